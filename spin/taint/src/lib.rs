//! Byte labels, propagation rules and the translator.
