# The CDN runs nginx, with a TLS key of its own. The ticket key stays on the customer's inner host, which
# releases only tickets and what is in them. Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn:      { address: "192.0.2.1:7401", key: "$cdn" }
  customer: { address: "192.0.2.2:7401", key: "$customer" }
secrets:
  ticket-key:
    owner: customer
    visits: process
    release: [openssl/tickets, nginx/ticket-name]
  tls-key:
    owner: cdn
    release: [openssl/sign]
resources:
  - path: /run/customer/ticket*.key
    owner: customer
    secret: ticket-key
  - path: /run/cdn/tls.key
    owner: cdn
    secret: tls-key
    format: private-key
