apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evalfleet # autoscaling.yaml names it too
resources:
  - redis.yaml
  - worker.yaml
  - autoscaling.yaml # needs KEDA; without it, remove this and give the workers `replicas`
  - store.yaml
  - scheduler.yaml
  - dashboard.yaml
images:
  # Your build of ../Dockerfile. A new tag for each build moves workers and nights on together.
  - {name: evalfleet, newName: registry.example.com/evalfleet, newTag: "1"}
# For scorers that run generated code, such as python_tests:
# components: [sandbox]
