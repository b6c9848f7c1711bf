# Home: an unchanged nginx image, with Spin added by an init container and Spry as a sidecar.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
images:
  - name: spin-spry
    newName: registry.example.com/spin-spry
configMapGenerator:
  - name: edge-nginx
    files:
      - nginx.conf
secretGenerator:
  - name: edge-spry
    files:
      - spry/key
      - spry/policy.yaml
      - spry/domains/cdn.yaml
      - spry/domains/customer.yaml
