domains:
  garage:
    address: "192.0.2.4:7401"
    key: "$garage"
    exclusive: false  # With true, it needs an nginx of its own.
secrets:
  garage-key: { owner: garage, visits: call, release: sign }
resources:
  - { path: /run/garage/tls.key, owner: garage, secret: garage-key, format: private-key }
