//! Which bytes of a private-key file are secret.
