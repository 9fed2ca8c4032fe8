# Not a CronJob, which would skip a night whose time daylight saving removes. The scheduler reads
# the campaign's own schedule, and resumes an interrupted night when its pod is replaced.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: scheduler}
  template:
    metadata:
      labels: {app: scheduler, evalfleet/store: mounted}
    spec:
      affinity:
        podAffinity: # see store.yaml
          requiredDuringSchedulingIgnoredDuringExecution:
            - labelSelector: {matchLabels: {evalfleet/store: mounted}}
              topologyKey: kubernetes.io/hostname
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: evalfleet
          args: [campaign, serve, campaign.yaml, --wait=600, --log-json]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: evalfleet, key: REDIS_PASSWORD}}
            - name: EVALFLEET_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
          envFrom:
            - secretRef: {name: evalfleet-keys, optional: true}
            - secretRef: {name: evalfleet-webhooks, optional: true}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: store}}
        - {name: tmp, emptyDir: {}}
