//! Converting between the runtime's own types and the messages of `delta.proto`, where a delta is made or applied.
//!
//! Converting refuses a value that is malformed in itself. `visit::process::vet` then compares it with what home sent.

use std::ops::Range;

use anyhow::{Result, ensure};
use taint::layout::PROGRAM_END;
use wire::delta::Extent;

pub trait Wire: Sized {
    type Message;
    fn to_wire(&self) -> Self::Message;
    fn from_wire(message: Self::Message) -> Result<Self>;
}

/// Implements [`Wire`] for a struct and the message of the same name. Fields before the semicolon are copied, and those
/// after it are converted. Any others are spelled out for each direction, each with a comma after it.
macro_rules! fields {
    ($name:ident { $($copied:ident),* $(; $($converted:ident),*)? }) => {
        fields!($name { $($copied),* ; $($($converted),*)? } to_wire(it) {} from_wire(it) {});
    };
    ($name:ident { $($copied:ident),* ; $($converted:ident),* }
     to_wire($ours:ident) { $($sent:tt)* } from_wire($theirs:ident) { $($kept:tt)* }) => {
        impl Wire for $name {
            type Message = wire::delta::$name;
            fn to_wire(&self) -> Self::Message {
                let $ours = self;
                Self::Message { $($sent)* $($copied: $ours.$copied.clone(),)* $($converted: $ours.$converted.to_wire(),)* }
            }
            fn from_wire($theirs: Self::Message) -> anyhow::Result<Self> {
                Ok(Self { $($kept)* $($copied: $theirs.$copied,)* $($converted: Wire::from_wire($theirs.$converted)?,)* })
            }
        }
    };
}
pub(crate) use fields;

impl<T: Wire> Wire for Vec<T> {
    type Message = Vec<T::Message>;
    fn to_wire(&self) -> Self::Message {
        self.iter().map(T::to_wire).collect()
    }
    fn from_wire(all: Self::Message) -> Result<Self> {
        all.into_iter().map(T::from_wire).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    type Message = Option<T::Message>;
    fn to_wire(&self) -> Self::Message {
        self.as_ref().map(T::to_wire)
    }
    fn from_wire(message: Self::Message) -> Result<Self> {
        message.map(T::from_wire).transpose()
    }
}

impl Wire for Range<u64> {
    type Message = Extent;
    fn to_wire(&self) -> Extent {
        Extent { start: self.start, end: self.end }
    }
    fn from_wire(Extent { start, end }: Extent) -> Result<Self> {
        ensure!(start == end || start < end && end <= PROGRAM_END, "a range is outside the program's memory");
        Ok(start..end)
    }
}

/// Protobuf has an empty or zero field where there is no value.
pub fn given<T: Default + PartialEq>(field: T) -> Option<T> {
    (field != T::default()).then_some(field)
}
