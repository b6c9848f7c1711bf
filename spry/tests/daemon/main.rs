//! Real daemons, with real CRIU, serving a fake process that speaks `local.proto`. They need root.

mod blocking;
mod fake;
mod fixture;
mod meeting;
mod starting;
mod users;
mod visiting;
