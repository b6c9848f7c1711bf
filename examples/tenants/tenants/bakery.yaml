domains:
  bakery:
    address: "192.0.2.2:7401"
    key: "$bakery"
    exclusive: true  # The default. With false, it may share an nginx that moves.
secrets:
  bakery-key: { owner: bakery, visits: call, release: sign }
resources:
  - { path: /run/bakery/tls.key, owner: bakery, secret: bakery-key, format: private-key }
