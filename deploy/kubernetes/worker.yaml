apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      terminationGracePeriodSeconds: 630 # the drain below, and then SIGTERM
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: evalfleet
          args:
            - worker
            - campaign.yaml
            - --concurrency=2
            - --max-memory=1024
            - --heartbeat-file=/tmp/heartbeat
            - --log-json
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: evalfleet, key: REDIS_PASSWORD}}
            - name: EVALFLEET_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
          envFrom:
            - secretRef: {name: evalfleet-keys, optional: true}
          # SIGTERM alone hands back what takes over 5 s, and a long job would be paid for twice.
          lifecycle:
            preStop:
              exec: {command: [sh, -c, 'exec evalfleet fleet drain "$(uname -n)" --wait=600']}
          startupProbe:
            exec: &beating
              command: [sh, -c, "find /tmp/heartbeat -newermt '30 seconds ago' | grep -q ."]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec: *beating
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi}
            # At this limit Kubernetes kills every process, so the worker ends its largest at 90%.
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
