//! Checks the store's copy of every gateway's chains.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
};

use aws_lc_rs::signature::KeyPair;
use tokio::task::block_in_place;

use super::{FleetLog, columns, identity};
use crate::{
    audit::{
        Layout,
        chain::{hash, is_signed},
        chain_end::End,
        link::Link,
        record::{CheckpointKind, VERSION},
        rekeys::Rekey,
        verify::{BAD_SIGNATURE, Report, records},
        verify_keys::TrustedKeys,
    },
    store::{
        StoreError,
        postgres::audit::{ChainRow, RecordRow},
    },
};

/// How many chains or records one statement fetches.
const STEP: usize = 1000;
/// How often the check of a chain begins again because retention has moved its start.
const MAX_RESTARTS: usize = 10;

/// The check of one chain, from its first record that is kept to its last.
struct ChainCheck {
    row: ChainRow,
    /// The `seq` that the next record must have.
    next_seq: u64,
    /// The `seq` after the last checkpoint.
    signed: u64,
    previous_hash: String,
    is_closed: bool,
    /// The number of `gap` records.
    gaps: u64,
    /// The key that its checkpoints are signed with. Whether that key may sign is known only at the end.
    signer: Option<Vec<u8>>,
    /// The latest time of a checkpoint.
    signed_at: String,
    rekeys: Vec<Rekey>,
    /// The first fault, at which the check stops.
    fault: Option<String>,
}

impl FleetLog {
    /// `trusted` is any one of the keys that have signed the chains. Without it, this gateway's own is trusted.
    pub async fn verify(&self, trusted: Option<[u8; 32]>) -> anyhow::Result<Report> {
        // Read first, so that the store is not blamed for what is written during the check.
        let on_disk = block_in_place(|| ends_on_disk(&self.layout))?;
        let mut named_chains = self.named_chains().await?;
        let mut checks: Vec<ChainCheck> = Vec::new();
        loop {
            let rows = self.tables.chains(checks.last().map_or(0, |check| check.row.key), STEP).await?;
            if rows.is_empty() {
                break;
            }
            for row in rows {
                named_chains.remove(&row.key);
                checks.push(self.check_chain(row).await?);
            }
        }
        let trusted = trusted.as_ref().map_or(self.key.public_key().as_ref(), |key| &key[..]);
        let mut report = block_in_place(|| report_on(checks, trusted, on_disk));
        if !named_chains.is_empty() {
            report.faults.push("records added to the store that belong to no chain".into());
        }
        if !self.tables.are_positions_sound().await? {
            report.faults.push("edited positions in the store, which hide records from searches".into());
        }
        Ok(report)
    }

    /// The keys of the chains that records say they belong to.
    async fn named_chains(&self) -> Result<HashSet<u64>, StoreError> {
        let (mut keys, mut lowest) = (HashSet::new(), Some(i64::MIN));
        while let Some(from) = lowest
            && let Some(key) = self.tables.next_named_chain(from).await?
        {
            keys.insert(key.cast_unsigned());
            lowest = key.checked_add(1);
        }
        Ok(keys)
    }

    async fn check_chain(&self, row: ChainRow) -> Result<ChainCheck, StoreError> {
        let mut check = self.read_chain(row).await?;
        for _ in 0..MAX_RESTARTS {
            if check.fault.is_none() {
                break;
            }
            match self.tables.chain(&check.row.id).await? {
                Some(row) if row.start != check.row.start => check = self.read_chain(row).await?,
                _ => break,
            }
        }
        Ok(check)
    }

    async fn read_chain(&self, row: ChainRow) -> Result<ChainCheck, StoreError> {
        let (mut check, mut position) = (ChainCheck::new(row), 0);
        while check.fault.is_none() {
            let rows = self.tables.records_of(&check.row, position, STEP).await?;
            check.fault = block_in_place(|| rows.iter().try_for_each(|record| check.add(record))).err();
            match rows.last() {
                Some(last) if rows.len() == STEP => position = last.position,
                _ => break,
            }
        }
        if check.fault.is_none() && check.next_seq < check.row.next.seq {
            let missing = records(check.row.next.seq - check.next_seq);
            check.fault = Some(format!("{missing} removed from the end of {}", check.name()));
        }
        Ok(check)
    }
}

impl ChainCheck {
    fn new(row: ChainRow) -> Self {
        Self {
            next_seq: row.start.seq,
            signed: row.start.seq,
            previous_hash: row.start.prev.clone(),
            is_closed: false,
            gaps: 0,
            signer: None,
            signed_at: String::new(),
            rekeys: Vec::new(),
            fault: None,
            row,
        }
    }

    /// Takes the next record, or says what is wrong with it.
    fn add(&mut self, record: &RecordRow) -> Result<(), String> {
        let here = self.next_seq;
        let Ok(link) = serde_json::from_slice::<Link<'_>>(&record.line) else { return self.at("edited record", here) };
        if link.v != VERSION {
            return self.at("record of an unknown version", here);
        }
        match (link.seq == here, link.prev == self.previous_hash) {
            (true, true) => {}
            (true, false) => return self.at("edited record", here.saturating_sub(1)),
            (false, true) => return self.at("edited record", here),
            _ if link.seq < here => return self.at("repeated or reordered record", link.seq),
            _ => return self.at(&format!("{} removed or moved before", records(link.seq - here)), link.seq),
        }
        if self.is_closed {
            return self.at("record added after the end", here);
        }
        let has_other_name = link.gateway.is_some_and(|name| name != self.row.gateway);
        if has_other_name || columns::of(&record.line).as_ref() != Some(&record.columns) {
            return self.at("edited record, or edited columns that hide it from searches", here);
        }
        if here == 0 && identity::id_of(&record.line) != self.row.id {
            return self.at("edited record, or one of another chain", here);
        }
        self.gaps += u64::from(link.event == "gap");
        if link.event == "checkpoint" || link.seq == 0 {
            self.add_checkpoint(link, &record.line)?;
        }
        self.next_seq = here.saturating_add(1);
        self.previous_hash = String::from_utf8_lossy(&hash(&record.line)).into_owned();
        Ok(())
    }

    fn add_checkpoint(&mut self, link: Link<'_>, line: &[u8]) -> Result<(), String> {
        let key = link.key.and_then(|key| hex::decode(key).ok()).filter(|key| is_signed(line, key));
        let has_changed = self.signer.is_some() && self.signer != key;
        if key.is_none() || has_changed || link.chain != Some(self.row.number) {
            return self.at(BAD_SIGNATURE, link.seq);
        }
        self.signer = key;
        self.signed_at = link.time.max(&self.signed_at).into();
        self.signed = link.seq.saturating_add(1);
        self.is_closed = link.kind == Some(CheckpointKind::End.as_str());
        if !link.rekeys.is_empty() {
            self.rekeys = link.rekeys;
        }
        Ok(())
    }

    /// Adds the chain's faults, notes and counts to the report.
    fn report(&self, keys: &TrustedKeys, on_disk: Option<&End>, report: &mut Report) {
        let (name, ChainRow { id, start, is_finished, .. }) = (self.name(), &self.row);
        report.faults.extend(self.fault.clone());
        if self.signer.as_ref().is_some_and(|key| !keys.may_sign(key, &self.signed_at)) {
            report.faults.push(format!("{BAD_SIGNATURE}: {name}"));
        } else if !keys.all().any(|key| identity::is_start_signed(key, id, start)) {
            report.faults.push(match start.seq {
                0 => format!("{name} was not added by a gateway"),
                _ => format!("records removed from the start of {name}, and not by retention"),
            });
        }
        if *is_finished && on_disk.is_some_and(|end| end.records > self.row.next.seq) {
            report.faults.push(format!("records removed from the end of {name}; this gateway's disk has them"));
        }
        if on_disk.is_some_and(|end| end.records == self.next_seq && end.hash != self.previous_hash) {
            report.faults.push(format!("{name} differs from the chain on this gateway's disk"));
        }
        if self.fault.is_none() && !self.is_closed && self.count() > 0 {
            let why = if *is_finished { "its gateway crashed" } else { "its gateway runs, or crashed" };
            let unsigned = self.next_seq - self.signed;
            report.notes.push(format!("{name} is not closed: {why}; unsigned records: {unsigned}"));
        }
        if self.gaps > 0 {
            report.notes.push(format!("{name} has {} of a gap: see `keyweir audit --event gap`", records(self.gaps)));
        }
        report.chains += u64::from(self.count() > 0);
        report.records += self.count();
    }

    /// How many records have passed the check.
    fn count(&self) -> u64 {
        self.next_seq - self.row.start.seq
    }

    fn at(&self, what: &str, seq: u64) -> Result<(), String> {
        Err(format!("{what}: seq {seq} in {}", self.name()))
    }

    fn name(&self) -> String {
        format!("the store's copy of chain {} of {}", self.row.number, self.row.gateway)
    }
}

fn report_on(mut checks: Vec<ChainCheck>, trusted: &[u8], on_disk: Vec<(Option<String>, End)>) -> Report {
    checks.sort_by(|one, other| (&one.row.gateway, one.row.number).cmp(&(&other.row.gateway, other.row.number)));
    let keys = TrustedKeys::new(trusted, checks.iter().map(|check| check.rekeys.clone()));
    let ends: BTreeMap<&str, &End> = on_disk.iter().filter_map(|(id, end)| Some((id.as_deref()?, end))).collect();
    let mut report = Report { notes: keys.notes().collect(), ..Report::default() };
    for of_gateway in checks.chunk_by(|one, other| one.row.gateway == other.row.gateway) {
        let Some(name) = of_gateway.first().map(|check| &check.row.gateway) else { continue };
        let (chains_before, records_before) = (report.chains, report.records);
        for check in of_gateway {
            check.report(&keys, ends.get(check.row.id.as_str()).copied(), &mut report);
        }
        let numbers: Vec<u64> = of_gateway.iter().map(|check| check.row.number).collect();
        for pair in numbers.windows(2).filter(|pair| pair[1] - pair[0] > 1) {
            report.notes.push(format!("the store has no chain of {name} between {} and {}", pair[0], pair[1]));
        }
        let (chains, count) = (report.chains - chains_before, report.records - records_before);
        report.notes.push(format!("gateway {name}: chains {chains}, records {count}"));
    }
    if checks.iter().any(|check| check.row.start.seq > 0) {
        report.notes.push("the store lacks older records, as after retention".into());
    }

    let copied: HashMap<&str, u64> = checks.iter().map(|check| (check.row.id.as_str(), check.row.next.seq)).collect();
    let copied = |id: &Option<String>| id.as_deref().and_then(|id| copied.get(id)).copied().unwrap_or(0);
    let waiting: u64 = on_disk.iter().map(|(id, end)| end.records.saturating_sub(copied(id))).sum();
    if waiting > 0 {
        report.notes.push(format!("the store does not have {} of this gateway's disk yet", records(waiting)));
    }
    report
}

/// The id of each chain on this disk, if it has one yet, and where that chain ends.
fn ends_on_disk(layout: &Layout) -> io::Result<Vec<(Option<String>, End)>> {
    let mut ends = Vec::new();
    for chain in layout.chains()? {
        if let Some(end) = End::of(layout, chain)? {
            ends.push((identity::stored_id(layout, chain)?, end));
        }
    }
    Ok(ends)
}
