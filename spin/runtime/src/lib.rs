//! The runtime inside the process: loader, modes, syscalls and moves.
