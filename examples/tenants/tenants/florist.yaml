domains:
  florist:
    address: "192.0.2.3:7401"
    key: "$florist"
    exclusive: false  # With true, it needs an nginx of its own.
secrets:
  florist-key: { owner: florist, visits: call, release: sign }
resources:
  - { path: /run/florist/tls.key, owner: florist, secret: florist-key, format: private-key }
