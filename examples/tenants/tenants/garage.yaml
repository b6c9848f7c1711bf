domains:
  garage:
    address: "192.0.2.4:7401"
    key: "$garage"
    exclusive: true  # The default. With false, it may share an nginx that moves.
secrets:
  garage-key: { owner: garage, visits: call, release: sign }
resources:
  - { path: /run/garage/tls.key, owner: garage, secret: garage-key, format: private-key }
