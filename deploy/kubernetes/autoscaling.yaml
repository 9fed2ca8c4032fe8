# KEDA reads the backlog straight from the dashboard, so no Prometheus server is needed.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 1 # a run waits only so long for its first worker
  maxReplicaCount: 16
  triggers:
    - type: metrics-api
      metadata:
        url: http://dashboard.evalfleet.svc:8377/metrics
        format: prometheus
        # It omits model calls, which the providers' limits bound however many workers there are.
        valueLocation: evalfleet_fleet_scalable_backlog_jobs
        targetValue: "200" # jobs for each worker; lower it for slow scorers
        authMode: bearer
      authenticationRef: {name: dashboard}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: dashboard
spec:
  secretTargetRef:
    - {parameter: token, name: evalfleet, key: EVALFLEET_DASHBOARD_TOKEN}
