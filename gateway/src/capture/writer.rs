//! The thread that encrypts and writes captures, and removes old ones.
//!
//! It runs also without `[capture]`, to expire what an earlier configuration left.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use keyweir_broker::{CaptureKey, files::make_private_directory, leaks::Watchlist, scrub::Scrubber};
use keyweir_config::schema::Capture as Settings;
use nix::sys::statvfs::statvfs;
use tokio::{runtime::Handle, sync::oneshot};

use super::{
    Directory, Recording,
    directory::BLOCK_SIZE,
    format::{self, Envelope, MAGIC, Part},
    kept::Kept,
};
use crate::{memory::MemoryReservation, store::Store};

/// While this much waits for the disk, further parts are left out.
const MAX_QUEUED: usize = 64 << 20;
/// About what a part takes in the queue, beside its texts and its body.
const PART_OVERHEAD: usize = 512;
/// Captures leave this much of the disk free, or a tenth of a small one. Without room for its audit record, a request
/// is refused.
const DISK_RESERVE: u64 = 256 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Other processes' captures are noticed after this time at the latest.
const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The handle to the thread, which ends with the last clone.
#[derive(Clone)]
pub struct Captures {
    jobs: mpsc::Sender<Job>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    queued_bytes: AtomicUsize,
    lost_parts: AtomicU64,
}

enum Job {
    Append(Box<Queued>),
    Configure(Option<Settings>, Option<Arc<Watchlist>>),
    Flush(oneshot::Sender<()>),
}

struct Queued {
    recording: Arc<Recording>,
    envelope: Envelope,
    body: Option<Kept>,
    size: usize,
    /// Counts the envelope. The body counts itself.
    _memory: MemoryReservation,
}

struct Writer {
    store: Store,
    runtime: Handle,
    counts: Arc<Counts>,
    directory: Directory,
    /// Fetched for the first capture.
    key: Option<CaptureKey>,
    /// What `[leaks]` looks for at present.
    watchlist: Option<Arc<Watchlist>>,
    keep_size: u64,
    /// How much may be written before the directory is measured again.
    room: u64,
    next_sweep: Instant,
    last_warning: Option<Instant>,
}

impl Captures {
    /// Call it inside the runtime.
    pub fn start(store: Store, settings: Option<&Settings>, watchlist: Option<Arc<Watchlist>>) -> io::Result<Self> {
        let ((jobs, receiver), counts) = (mpsc::channel(), Arc::<Counts>::default());
        let mut writer = Writer {
            directory: Directory::new(store.directory(), None),
            store,
            runtime: Handle::current(),
            counts: counts.clone(),
            key: None,
            watchlist,
            keep_size: u64::MAX,
            room: 0,
            next_sweep: Instant::now(),
            last_warning: None,
        };
        writer.configure(settings);
        thread::Builder::new().name("capture".into()).spawn(move || writer.run(&receiver))?;
        Ok(Self { jobs, counts })
    }

    /// Applies the settings of a reload, also to the captures that exist.
    pub fn configure(&self, settings: Option<&Settings>, watchlist: Option<Arc<Watchlist>>) {
        let _ = self.jobs.send(Job::Configure(settings.cloned(), watchlist));
    }

    /// Waits until all that is queued has been written, but only for a few seconds.
    pub async fn flush(&self) {
        let (done, is_done) = oneshot::channel();
        let _ = self.jobs.send(Job::Flush(done));
        if tokio::time::timeout(FLUSH_TIMEOUT, is_done).await.is_err() {
            tracing::warn!("the disk is slow, and the latest captures have not been written");
        }
    }

    /// How many heads, bodies and messages could not be written.
    pub fn lost_parts(&self) -> u64 {
        self.counts.lost_parts.load(Relaxed)
    }

    pub(super) fn queue(&self, recording: Arc<Recording>, mut envelope: Envelope, body: Option<Kept>) {
        let envelope_size = PART_OVERHEAD + envelope.part.texts().iter().map(|text| text.len()).sum::<usize>();
        let mut memory = recording.owner.memory.for_buffers(&recording.owner.limits);
        if self.counts.queued_bytes.load(Relaxed) >= MAX_QUEUED || memory.grow(envelope_size).is_err() {
            self.counts.lost_parts.fetch_add(1, Relaxed);
            return;
        }
        let size = envelope_size + body.as_ref().map_or(0, |kept| kept.bytes.capacity());
        self.counts.queued_bytes.fetch_add(size, Relaxed);
        let _ = self.jobs.send(Job::Append(Box::new(Queued { recording, envelope, body, size, _memory: memory })));
    }
}

impl Writer {
    fn run(mut self, jobs: &Receiver<Job>) {
        let mut known_losses = 0;
        loop {
            if self.next_sweep <= Instant::now()
                && let Err(error) = self.sweep(0)
            {
                self.warn(format_args!("cannot remove old captures: {error}"));
            }
            match jobs.recv_timeout(self.next_sweep.saturating_duration_since(Instant::now())) {
                Ok(Job::Append(mut queued)) => {
                    if let Err(error) = self.append(&mut queued) {
                        self.counts.lost_parts.fetch_add(1, Relaxed);
                        self.warn(format_args!("requests go on, but their captures are being lost: {error}"));
                    }
                    self.counts.queued_bytes.fetch_sub(queued.size, Relaxed);
                }
                Ok(Job::Configure(settings, watchlist)) => {
                    self.configure(settings.as_ref());
                    self.watchlist = watchlist;
                }
                Ok(Job::Flush(done)) => drop(done),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let losses = self.counts.lost_parts.load(Relaxed);
            if std::mem::replace(&mut known_losses, losses) < losses {
                self.warn(format_args!("parts of captures were left out: the disk is too slow, or memory is short"));
            }
        }
    }

    fn configure(&mut self, settings: Option<&Settings>) {
        self.directory.keep_for = settings.map(|settings| settings.keep_for.0);
        self.keep_size = settings.map_or(u64::MAX, |settings| settings.keep_size.0 as u64);
        self.next_sweep = Instant::now();
    }

    fn append(&mut self, Queued { recording, envelope, body, .. }: &mut Queued) -> io::Result<()> {
        let body = body.as_mut().map(|kept| std::mem::take(&mut kept.bytes)).unwrap_or_default();
        let mut body = remove_secrets(&recording.owner.scrubbers, envelope, body);
        if let Some(masking) = &recording.owner.masking {
            envelope.is_masked = masking.apply(&mut envelope.part, &mut body, self.watchlist.as_deref());
        }
        let cipher = self.key()?.cipher_for(&recording.file.to_string()).map_err(io::Error::other)?;
        let mut bytes = format::encode_frame(&cipher, envelope, &body)?;
        let is_first = matches!(envelope.part, Part::Request(_));
        if is_first {
            bytes.splice(..0, MAGIC.iter().copied());
            make_private_directory(&self.directory.path)?;
            self.sweep_by(self.directory.expiry_of(&recording.file));
        }
        self.make_room(bytes.len() as u64 + if is_first { BLOCK_SIZE } else { 0 })?;
        match append_whole(&self.directory.path_of(&recording.file), &bytes, is_first) {
            // The capture has expired, or has made room for others, while its request went on.
            Err(error) if error.kind() == ErrorKind::NotFound && !is_first => Ok(()),
            written => written,
        }
    }

    fn key(&mut self) -> io::Result<&CaptureKey> {
        let key = match self.key.take() {
            Some(key) => key,
            None => {
                let (store, (sender, fetched)) = (self.store.clone(), oneshot::channel());
                self.runtime.spawn(async move { drop(sender.send(store.capture_key().await)) });
                fetched.blocking_recv().map_err(io::Error::other)?.map_err(io::Error::other)?
            }
        };
        Ok(self.key.insert(key))
    }

    /// Fails unless both `keep_size` and the disk have room for `size` more bytes.
    fn make_room(&mut self, size: u64) -> io::Result<()> {
        if size > self.keep_size {
            return Err(io::Error::other("a part is larger than `[capture] keep_size`"));
        }
        if size > self.room {
            self.sweep(size)?;
        }
        let disk = statvfs(&self.directory.path)?;
        let [free, total] = [disk.blocks_available(), disk.blocks()].map(|blocks| blocks * disk.fragment_size());
        // Some file systems report no size at all.
        if total > 0 && free < size + DISK_RESERVE.min(total / 10) {
            return Err(io::Error::other("the disk is nearly full, and the rest is left to the audit log"));
        }
        self.room = self.room.saturating_sub(size);
        Ok(())
    }

    /// Removes what has expired, and then the oldest captures until `needed` more bytes fit into `keep_size`.
    ///
    /// It makes room for a tenth of `keep_size` at once, because measuring the directory takes a while.
    fn sweep(&mut self, needed: u64) -> io::Result<()> {
        let began = Instant::now();
        self.next_sweep = began + MAX_SWEEP_INTERVAL;
        let files = self.directory.sweep()?;
        let room = if needed == 0 { 0 } else { needed.max(self.keep_size / 10) };
        if self.keep_size < u64::MAX {
            self.directory.shrink(&files, self.keep_size - room)?;
        }
        self.room = room;
        if let Some(expiry) = files.iter().map(|file| self.directory.expiry_of(file)).min() {
            self.sweep_by(expiry);
        }
        // A large directory is swept less often, so that sweeping takes a small share of the time.
        self.next_sweep = self.next_sweep.max(began + MIN_SWEEP_INTERVAL.max(20 * began.elapsed()));
        Ok(())
    }

    fn sweep_by(&mut self, time: SystemTime) {
        let wait = time.duration_since(SystemTime::now()).unwrap_or_default();
        self.next_sweep = self.next_sweep.min(Instant::now() + wait.max(MIN_SWEEP_INTERVAL));
    }

    fn warn(&mut self, message: std::fmt::Arguments<'_>) {
        if self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

/// Puts the placeholder in place of each brokered secret, and notes in the envelope if there was one.
fn remove_secrets(scrubbers: &[Arc<Scrubber>], envelope: &mut Envelope, mut body: Vec<u8>) -> Vec<u8> {
    for scrubber in scrubbers {
        for text in envelope.part.texts() {
            if let Cow::Owned(clean) = scrubber.scrub(text.as_bytes(), false) {
                (*text, envelope.held_secret) = (String::from_utf8_lossy(&clean).into(), true);
            }
        }
        if let Cow::Owned(clean) = scrubber.scrub(&body, true) {
            (body, envelope.held_secret) = (clean, true);
        }
    }
    body
}

/// Appends all of `bytes` or none, because a part of a frame would spoil the frames after it.
fn append_whole(path: &Path, bytes: &[u8], is_new: bool) -> io::Result<()> {
    let mut file = File::options().append(true).create_new(is_new).mode(0o600).open(path)?;
    let length = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| {
        let _ = if is_new { std::fs::remove_file(path) } else { file.set_len(length) };
    })
}
