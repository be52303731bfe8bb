//! A name in transit.

use core::fmt;
use core::str::FromStr;
use core::time::Duration;
use std::sync::Arc;

use super::error::{Error, Refusal};
use super::header::{VERSION, check_version};
use super::mapping;
use super::name::{self, PREFIX};
use super::namespace::Namespace;
use super::segment::{Extent, Segment};
use super::transit::{MAX_LAPSE, Round};
use crate::storage::Storage;

const SCHEME: &str = "tensalloc";

/// A line of text that leads to a storage in a named segment, and keeps the segment alive until it
/// is redeemed or lapses. The sender may drop its storage, or exit, at once.
///
/// Issue one ticket for each receiver, and redeem its text once: a second time takes the count of
/// another ticket for the same segment, which may then find the segment gone.
///
/// ```
/// use std::time::Duration;
/// use tensalloc::shared::{Namespace, Pool, Ticket};
///
/// let batch = Pool::named(Namespace::new()).copy_of_slice(&[1.0f32, 2.0])?;
/// let text = Ticket::issue(&batch, Duration::from_secs(60))?.to_string();
/// drop(batch);
///
/// // Usually in another process:
/// let batch = text.parse::<Ticket>()?.redeem(&Namespace::new())?;
/// assert_eq!(batch.len(), 8);
/// # Ok::<(), tensalloc::shared::Error>(())
/// ```
#[derive(Debug, PartialEq, Eq, Hash)]
#[must_use = "a ticket that is not redeemed keeps its segment until it lapses"]
pub struct Ticket {
    name: String,
    id: u64,
    round: Round,
    extent: Extent,
}

impl Ticket {
    /// A ticket for `storage`, which may be a view, that is good for `lapse`: at most a day.
    pub fn issue(storage: &Storage, lapse: Duration) -> Result<Self, Error> {
        if lapse > MAX_LAPSE {
            return Err(Error::LapseTooLong(lapse));
        }
        let Some((segment, extent)) = Segment::locate(storage)? else {
            let (name, extent) = ("empty".to_owned(), Extent::default());
            return Ok(Self {
                name,
                id: 0,
                round: Round(0),
                extent,
            });
        };
        let name = segment
            .path()
            .filter(|path| name::leads_to(path, segment.file()))
            .and_then(|path| path.file_name()?.to_str()?.strip_prefix(PREFIX))
            .ok_or(Error::Unnamed)?
            .to_owned();
        segment.verify(Extent::default())?;
        let round = segment
            .transit()
            .issue(name::now(), lapse)
            .ok_or(Error::TooManyTickets)?;
        Ok(Self {
            name,
            id: segment.identity().id(),
            round,
            extent,
        })
    }

    /// Trades the ticket for its storage. A lapsed ticket still works while something else keeps
    /// the segment alive, and after a failure the ticket's text is good for another try.
    pub fn redeem(self, namespace: &Namespace) -> Result<Storage, Error> {
        if self.extent.len == 0 {
            return mapping::empty();
        }
        let segment = namespace.find(namespace.path(&self.name)?, self.id)?;
        segment.verify(self.extent)?;
        let storage = Arc::clone(&segment).storage(self.extent)?;
        segment.transit().redeem(self.round);
        Ok(storage)
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            id,
            round: Round(round),
            extent: Extent { offset, len },
        } = self;
        write!(
            f,
            "{SCHEME}:{VERSION}:{name}:{id:016x}:{round}:{offset}:{len}"
        )
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        fn number<T: FromStr>(text: &str) -> Result<T, Refusal> {
            text.parse().map_err(|_| Refusal::Malformed)
        }

        let fields: Vec<_> = text.splitn(8, ':').collect();
        let [SCHEME, version, rest @ ..] = fields.as_slice() else {
            return Err(Refusal::Malformed.into());
        };
        check_version(number(version)?)?;
        let &[name, id, round, offset, len] = rest else {
            return Err(Refusal::Malformed.into());
        };
        name::check(name)?;
        Ok(Self {
            name: name.to_owned(),
            id: u64::from_str_radix(id, 16).map_err(|_| Refusal::Malformed)?,
            round: Round(number(round)?),
            extent: Extent {
                offset: number(offset)?,
                len: number(len)?,
            },
        })
    }
}
