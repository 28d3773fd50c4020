apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: tidegate
    files: [tidegate.yaml]
    # The pods reload the file, so new rules need no rollout.
    options: { disableNameSuffixHash: true }
