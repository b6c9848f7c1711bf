# The key's owner: several replicas behind a Service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
images:
  - name: spin-spry
    newName: registry.example.com/spin-spry
secretGenerator:
  - name: owner-site
    files:
      - site/tls.key
      - site/tls.crt
  - name: owner-spry
    files:
      - spry/key
      - spry/policy.yaml
      - spry/domains/cdn.yaml
      - spry/domains/customer.yaml
