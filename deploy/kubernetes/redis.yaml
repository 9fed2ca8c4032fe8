# It keeps nothing on disk: runs and workers carry on when it comes back empty.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would split the fleet
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          # The settings come on standard input, since every user of the node can see a command line.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<EOF
              requirepass $REDISCLI_AUTH
              maxmemory 768mb
              maxmemory-policy noeviction
              save ""
              EOF
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: evalfleet, key: REDIS_PASSWORD}}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379, targetPort: redis}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app: redis}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}] # this namespace only
      ports: [{port: redis}]
