# SQLite files. The storage class must give a block or local volume, never a network file system
# (NFS, EFS, Azure Files, CephFS): SQLite's log needs memory that its users share. So the pods that
# mount it carry the label evalfleet/store, and an affinity that keeps them on one node.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
