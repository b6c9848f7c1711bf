//! What the command line says about how to run the program. It holds for every child and every later program.

use serde::{Deserialize, Serialize};

use super::study::Detail;
use crate::platform::tricks::Trick;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub always_track: bool,
    pub detail: Detail,
    pub without: Vec<Trick>,
    /// Print the translation of each block whose place, as messages give it, contains this.
    pub listed: Option<String>,
}
