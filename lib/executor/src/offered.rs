//! The owner's own functions. Home chooses their arguments, so each buffer is held to the size that is declared.

use libloading::os::unix::{Library, RTLD_NOW};
use summary::{Argument, Offer};
use wire::keys::{LONGEST_RESULT, Request};
use zeroize::Zeroizing;

use crate::error::Error;

/// A function that takes fewer integers or pointers ignores the rest.
type Entry = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;

pub struct Function {
    pub offer: Offer,
    entry: Entry,
    _library: Library,
}

impl Function {
    pub fn load(offer: Offer) -> Result<Self, Error> {
        let failed = |error: libloading::Error| Error::Module(error.to_string());
        // SAFETY: the owner has named this library in its policy, and so vouches for its code.
        let library = unsafe { Library::open(Some(&offer.library), RTLD_NOW) }.map_err(failed)?;
        // SAFETY: the owner has declared the symbol to be a C function. The library stays loaded beside the pointer.
        let entry = *unsafe { library.get::<Entry>(offer.symbol.as_bytes()) }.map_err(failed)?;
        Ok(Self { offer, entry, _library: library })
    }

    /// Gives what it returns, and then each buffer that comes out.
    pub fn call(&self, secret: &[u8], Request { context, .. }: &Request) -> Result<Vec<u8>, Error> {
        let Offer { arguments, returns, .. } = &self.offer;
        let numbers =
            &mut self.offer.numbers(|n| Some(u64::from_le_bytes(context.get(n)?[..].try_into().ok()?)));
        let size = self.offer.reply_size(numbers).filter(|&size| size <= LONGEST_RESULT as u64);
        size.filter(|_| context.len() == arguments.len()).ok_or(Error::Arguments)?;
        let (mut words, mut buffers) = ([0; 6], Vec::new());
        for ((position, argument), given) in arguments.iter().enumerate().zip(context) {
            let content = match argument {
                Argument::Number(_) => {
                    words[position] = numbers.0[position].ok_or(Error::Arguments)?;
                    continue;
                }
                Argument::String => Some(&given[..]),
                Argument::In(size) => {
                    Some(&given[..]).filter(|it| size.eval(numbers) == Some(it.len() as u64))
                }
                Argument::Secret(size) => {
                    Some(secret).filter(|it| size.eval(numbers) == Some(it.len() as u64))
                }
                Argument::Out(size) => size.eval(numbers).map(|size| &[0; LONGEST_RESULT][..size as usize]),
            };
            // Each ends as a C string does.
            let mut buffer = Zeroizing::new([content.ok_or(Error::Arguments)?, &[0]].concat());
            words[position] = buffer.as_mut_ptr() as u64;
            buffers.push((matches!(argument, Argument::Out(_)), buffer));
        }
        // SAFETY: each pointer is to a live buffer of the size that the owner has declared for that argument.
        let result = unsafe { (self.entry)(words[0], words[1], words[2], words[3], words[4], words[5]) };
        // The rest of the register has whatever the function left there, which may be part of the secret.
        let result = returns.map_or(0, |width| width.extend(result)).to_le_bytes();
        let outputs = buffers.iter().filter(|(is_out, _)| *is_out).flat_map(|(_, it)| &it[..it.len() - 1]);
        Ok(result.iter().chain(outputs).copied().collect())
    }
}
