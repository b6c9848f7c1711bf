//! What the trace says of a process, beyond its reports.

mod moves;
