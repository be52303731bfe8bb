//! Anonymous storages over a Unix socket.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::descriptor::locate_anonymous;
use super::error::{Context, Error, Refusal};
use super::header::Kind;
use super::hold::Hold;
use super::kept::Keeper;
use super::message::{MESSAGE_LEN, Message};
use super::segment::{Identity, Segment};
use super::socket::{self, Peeked};
use super::weight::Weight;
use super::{janitor, mapping};
use crate::storage::Storage;

const RECEIVE: &str = "receive a storage";

/// A segment of one storage is kept for its other views, if it is no larger than this, and the view that
/// is sent would fit in it this many times.
const MAX_KEPT: u64 = 64 << 20;
const MIN_VIEWS: u64 = 4;

/// One end of a Unix socket that carries storages from an anonymous [`Pool`](super::Pool), without
/// copying them. A storage that has been sent stays alive in the socket, whatever becomes of the
/// sender.
///
/// A run of storages from one segment sends its descriptor once, and the receiving end keeps
/// that segment until the next run starts or the socket closes. So only one process may send, and
/// one receive, in each direction.
///
/// ```
/// use tensalloc::shared::{Channel, Pool};
///
/// let (mut producer, mut consumer) = Channel::pair()?;
/// producer.send(&Pool::anonymous().copy_of_slice(&[1.0f32, 2.0])?)?;
/// drop(producer);
///
/// // Usually in another process:
/// while let Some(batch) = consumer.recv()? {
///     assert_eq!(batch.len(), 8);
/// }
/// # Ok::<(), tensalloc::shared::Error>(())
/// ```
#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    /// The segment that the other end keeps.
    lent: Option<Identity>,
    /// The segment that this end keeps, under the id that the sender knows it by.
    kept: Option<(u64, Arc<Segment>)>,
    keeper: Keeper,
}

impl Channel {
    /// A channel over a connected socket, which may be non-blocking or have timeouts, but must not
    /// have `SO_PEEK_OFF`.
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, lent: None, kept: None, keeper: Keeper::default() }
    }

    /// Two connected ends.
    pub fn pair() -> Result<(Self, Self), Error> {
        let (left, right) = UnixStream::pair().context("make a pair of sockets")?;
        Ok((Self::new(left), Self::new(right)))
    }

    /// The socket. Messages of your own, such as a tensor's shape, can go between storages, if the
    /// other end reads exactly their bytes and no further.
    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Sends `storage`, which may be a view. After an error, nothing has been sent.
    ///
    /// If the user has more descriptors in transit than `ulimit -n`, it gives [`Error::Io`], and can be
    /// tried again.
    pub fn send(&mut self, storage: &Storage) -> Result<(), Error> {
        let Some((segment, extent)) = locate_anonymous(storage)? else {
            return self.write(Message::default(), None);
        };
        let identity = segment.identity();
        let attached = self.lent != Some(identity);
        let keep = attached && has_neighbours(&segment, extent.len);
        let file = segment.file();
        let descriptor = attached.then(|| file.as_fd());
        let weight = Weight::draw()?;
        let message = Message { attached, keep, id: identity.id(), extent, weight };
        segment.retain(extent, weight)?;
        self.write(message, descriptor).inspect_err(|_| segment.release(extent, weight))?;
        if keep {
            self.lent = Some(identity);
        }
        Ok(())
    }

    /// Receives a storage, or `None` once the other end has closed.
    ///
    /// [`Error::Refused`] discards the message. After any other error, such as running out of
    /// descriptors, it is still there to be received.
    pub fn recv(&mut self) -> Result<Option<Storage>, Error> {
        let mut bytes = [0; MESSAGE_LEN];
        let peeked = socket::peek(&self.socket, &mut bytes).context(RECEIVE)?;
        let bytes = &mut bytes[..peeked.len];
        if bytes.is_empty() {
            self.kept = None;
            self.keeper.clear();
            return Ok(None);
        }
        let result = self.accept(bytes, peeked);
        if matches!(result, Ok(_) | Err(Error::Refused(_))) {
            self.socket.read_exact(bytes).context(RECEIVE)?;
        }
        result.map(Some)
    }

    fn write(&self, message: Message, descriptor: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        socket::send(&self.socket, &message.encode(), descriptor).context("send a storage")
    }

    fn accept(&mut self, bytes: &[u8], peeked: Peeked) -> Result<Storage, Error> {
        let message = Message::decode(bytes)?;
        // A peek can bring the descriptor of a later message, so the flag decides.
        let segment = match (message.attached, peeked.descriptor, &self.kept) {
            (true, Some(descriptor), _) => Segment::from_descriptor(descriptor.into())?,
            (true, None, _) if peeked.withheld => {
                return Err(io::Error::from_raw_os_error(libc::EMFILE)).context(RECEIVE);
            }
            (true, None, _) => return Err(Refusal::Malformed.into()),
            (false, ..) if message.extent.len == 0 => return mapping::empty(),
            (false, _, Some((id, kept))) if *id == message.id => Arc::clone(kept),
            (false, ..) => return Err(Refusal::UnknownSegment.into()),
        };
        if message.keep {
            self.kept = Some((message.id, Arc::clone(&segment)));
        }
        let storage = Hold::join(Arc::clone(&segment), message.extent)?.into_storage()?;
        segment.release(message.extent, message.weight);
        self.keeper.keep(&segment);
        janitor::attend();
        Ok(storage)
    }
}

/// Whether more storages from `segment` are likely to follow one of `len` bytes.
fn has_neighbours(segment: &Segment, len: u64) -> bool {
    let layout = segment.layout();
    layout.kind != Kind::Whole || layout.capacity <= MAX_KEPT && len <= layout.capacity / MIN_VIEWS
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
