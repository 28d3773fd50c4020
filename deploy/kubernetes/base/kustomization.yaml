# Apply one of the overlays in the sibling directories, each of which adds an autoscaler. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../rules, stateful-set.yaml, services.yaml, disruption-budget.yaml]
images:
  # Build and push the image, and set its name here.
  - { name: tidegate, newName: registry.example.com/tidegate, newTag: 0.1.0 }
