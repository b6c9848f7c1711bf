apiVersion: apps/v1
kind: Deployment
metadata:
  name: edge
spec:
  replicas: 20
  selector:
    matchLabels: { app: edge }
  template:
    metadata:
      labels: { app: edge }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9401" }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65521
        runAsGroup: 65521
        fsGroup: 65521
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: spin
          image: spin-spry
          command: [cp, /usr/bin/spin, /spin/spin]
          volumeMounts:
            - { name: spin, mountPath: /spin }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
        # A sidecar: nginx starts once it has a link to the owner, and it stops after nginx.
        - name: spry
          image: spin-spry
          restartPolicy: Always
          args: [serve, --state, /spin/state, --metrics, "0.0.0.0:9401"]
          ports:
            - { name: metrics, containerPort: 9401 }
          startupProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
          volumeMounts:
            - { name: spin, mountPath: /spin }
            - { name: spry, mountPath: /etc/spry, readOnly: true }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: nginx
          image: nginx:stable
          command: [/spin/spin, --spry, /spin/state/spry.sock, --, nginx, -e, stderr, -g, "daemon off;"]
          ports:
            - { name: https, containerPort: 8443 }
          # The handshake needs a signature, so an edge that is cut off from every owner gets no traffic.
          readinessProbe:
            httpGet: { scheme: HTTPS, path: /, port: https }
          volumeMounts:
            - { name: spin, mountPath: /spin, readOnly: true }
            - { name: nginx, mountPath: /etc/nginx, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: spin, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: nginx, configMap: { name: edge-nginx } }
        - name: spry
          secret:
            secretName: edge-spry
            defaultMode: 0440
            items:
              - { key: key, path: key }
              - { key: policy.yaml, path: policy.yaml }
              - { key: cdn.yaml, path: domains/cdn.yaml }
              - { key: customer.yaml, path: domains/customer.yaml }
