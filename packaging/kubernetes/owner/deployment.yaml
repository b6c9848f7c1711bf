apiVersion: apps/v1
kind: Deployment
metadata:
  name: owner
spec:
  replicas: 3
  selector:
    matchLabels: { app: owner }
  template:
    metadata:
      labels: { app: owner }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9401" }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65521
        runAsGroup: 65521
        fsGroup: 65521
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: owner }
      containers:
        - name: spry
          image: spin-spry
          args: [serve, --state, /state/spry, --metrics, "0.0.0.0:9401"]
          ports:
            - { name: spry, containerPort: 7401 }
            - { name: metrics, containerPort: 9401 }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: spry, mountPath: /etc/spry, readOnly: true }
            # Without subPath these would be links, and a rule that is not secret gives no link's target.
            - { name: site, mountPath: /etc/site/tls.key, subPath: tls.key, readOnly: true }
            - { name: site, mountPath: /etc/site/tls.crt, subPath: tls.crt, readOnly: true }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: state, emptyDir: {} }
        - { name: site, secret: { secretName: owner-site, defaultMode: 0440 } }
        - name: spry
          secret:
            secretName: owner-spry
            defaultMode: 0440
            items:
              - { key: key, path: key }
              - { key: policy.yaml, path: policy.yaml }
              - { key: cdn.yaml, path: domains/cdn.yaml }
              - { key: customer.yaml, path: domains/customer.yaml }
