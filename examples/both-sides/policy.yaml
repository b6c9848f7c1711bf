# The CDN's rules stay with the CDN, and the customer's key and script with the customer.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn:      { address: "192.0.2.1:7401", key: "$cdn" }
  customer: { address: "192.0.2.2:7401", key: "$customer" }
secrets:
  rules:   { owner: cdn, release: [modsecurity/rules] }
  script:  { owner: customer, visits: process, release: [njs/response] }
  tls-key: { owner: customer, visits: process, release: [openssl/sign] }
resources:
  - { path: /run/cdn/rules.conf, owner: cdn, secret: rules }
  - { path: /run/cdn/requests.log, owner: cdn, accepts: rules }
  - { path: /run/customer/shop.js, owner: customer, secret: script }
  - { path: /run/customer/tls.key, owner: customer, secret: tls-key, format: private-key }
  # njs examines each directory on the way to the script. This covers none of its files.
  - { path: /run/customer, owner: customer, access: migrate }
