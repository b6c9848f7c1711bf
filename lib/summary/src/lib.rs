//! Function summaries: what is known about a library, as data.
