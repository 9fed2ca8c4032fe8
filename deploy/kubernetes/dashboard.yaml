apiVersion: apps/v1
kind: Deployment
metadata:
  name: dashboard
spec:
  replicas: 1
  selector:
    matchLabels: {app: dashboard}
  template:
    metadata:
      labels: {app: dashboard, evalfleet/store: mounted}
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
        - name: dashboard
          image: evalfleet
          args: [serve, --host=0.0.0.0, --port=8377, --log-json]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: evalfleet, key: REDIS_PASSWORD}}
            - name: EVALFLEET_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: EVALFLEET_DASHBOARD_TOKEN
              valueFrom: {secretKeyRef: {name: evalfleet, key: EVALFLEET_DASHBOARD_TOKEN}}
          ports: [{name: http, containerPort: 8377}]
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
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
---
apiVersion: v1
kind: Service
metadata:
  name: dashboard
spec:
  selector: {app: dashboard}
  ports: [{name: http, port: 8377, targetPort: http}]
