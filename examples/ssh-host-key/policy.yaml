# sshd runs on the CDN's host. Its host key stays with the customer, who releases only signatures.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn:      { address: "192.0.2.1:7401", key: "$cdn" }
  customer: { address: "192.0.2.2:7401", key: "$customer" }
secrets:
  host-key:
    owner: customer
    release: [sign]
resources:
  - path: /run/customer/ssh_host_key
    owner: customer
    secret: host-key
    format: private-key
