//! The policy language: who owns which resources and secrets.
