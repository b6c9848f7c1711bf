domains:
  florist:
    address: "192.0.2.3:7401"
    key: "$florist"
    exclusive: true  # The default. With false, it may share an nginx that moves.
secrets:
  florist-key: { owner: florist, visits: call, release: sign }
resources:
  - { path: /run/florist/tls.key, owner: florist, secret: florist-key, format: private-key }
