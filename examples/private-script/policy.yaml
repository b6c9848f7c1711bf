# The CDN runs nginx. The script stays with the customer, who releases only the responses that it makes.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn:      { address: "192.0.2.1:7401", key: "$cdn" }
  customer: { address: "192.0.2.2:7401", key: "$customer" }
secrets:
  script:
    owner: customer
    visits: process
    release: [njs/response]
resources:
  - path: /run/customer/shop.js
    owner: customer
    secret: script
  - path: /run/customer  # njs examines each directory on the way to the script. This covers none of its files.
    owner: customer
