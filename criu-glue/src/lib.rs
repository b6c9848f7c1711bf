//! Dumps a process with CRIU and restores it as a twin.
