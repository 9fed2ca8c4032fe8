# bubblewrap makes a user namespace, mounts inside it and sets a limit in /proc/sys, and the default
# profiles forbid each. The worker still has no root and no capabilities. It needs a cluster with
# user namespaces, and a namespace whose Pod Security level is `privileged`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: worker
      spec:
        template:
          spec:
            hostUsers: false
            containers:
              - name: worker
                securityContext:
                  procMount: Unmasked
                  seccompProfile: {type: Unconfined}
                  appArmorProfile: {type: Unconfined}
