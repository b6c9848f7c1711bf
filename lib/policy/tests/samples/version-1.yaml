# A policy of version 1, which every release must go on reading in the same way.
version: 1
home: cdn
cpu: [x86-64-v3, aes]
domains:
  cdn: { address: "192.0.2.1:7401", key: "mH3kQ9ZxV1bT7uYcR5nLw2PaJd8Ef0GsKi4Oq6XtBvA=" }
  shop: { key: "Zr8NcW2yH5uKq0LxT3vBm7AeJ1dGf9SiP4oYn6RkCwE=", timeout: 3s, exclusive: true }
secrets:
  tls: { owner: shop, release: [openssl/sign] }
  prices: { owner: shop, readers: [cdn], addresses: public }
resources:
  - &key { path: /etc/shop/*.key, owner: shop, secret: tls, format: private-key }
  - { <<: *key, path: /etc/shop/old/**/*.key }
  - { path: /srv/shop/**, owner: shop, write: true, accepts: [prices], access: forward }
  - { path: /srv/shop/prices.csv, owner: shop, secret: prices }
  - { connect: "192.0.2.9:5432", owner: shop }
