apiVersion: v1
kind: Service
metadata:
  name: owner
spec:
  # Headless: the name gives each ready pod's address, and every edge keeps a link to each.
  clusterIP: None
  selector: { app: owner }
  ports:
    - { name: spry, port: 7401 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: owner
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: owner }
