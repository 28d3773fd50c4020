//! One call of `transact.lua`: encodes a batch of transactions, and decodes their verdicts from the
//! reply.

use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::script::{AlgorithmCode, Opcode};
use crate::algorithm::{
    CounterAccess, OwnedCounter, Reservation, State, get_max_refund, get_overdraft_ceiling,
};
use crate::clock::Millis;
use crate::store::hashed_operation::HashedOperation;
use crate::store::transaction::{TransactionEntry, apply_all_or_nothing};
use crate::store::{Action, Fit, Phase, Verdicts};
use tidegate_limit::{Algorithm, MAX_EXACT, Quota};

/// Appended to a sliding log's key to name its corrections, so that both keys are in one Cluster
/// slot.
const CORRECTIONS_SUFFIX: &[u8] = b":corrections";

pub type TransactionEntries = SmallVec<TransactionEntry<OwnedCounter>, 1>;

/// Identical transactions, which the script applies together.
struct Step<'a> {
    ops: &'a [HashedOperation],
    repeats: u16,
}

pub struct Batch<'a> {
    steps: Vec<Step<'a>>,
    /// The index in `steps` of each transaction.
    step_indices: Vec<usize>,
    keys: Vec<&'a HashedOperation>,
    /// For each counter, its index in `keys`, from 1, and the last step that uses it.
    counters: HashMap<u128, (u16, usize)>,
}

/// Creates the entries of `ops`, in which the first charge to a counter is the owner of later ones.
pub fn build_entries(ops: &[HashedOperation]) -> TransactionEntries {
    let mut entries = TransactionEntries::new();
    for (index, op) in ops.iter().enumerate() {
        let is_charge = |op: &HashedOperation| op.action.charge_cost().is_some();
        entries.push(TransactionEntry::new(index, op.action));
        let is_duplicate = |other: &HashedOperation| {
            other.counter == op.counter && is_charge(other) && is_charge(op)
        };
        if let Some(owner) = ops[..index].iter().position(is_duplicate) {
            TransactionEntry::merge(&mut entries, owner, index);
        }
    }
    entries
}

impl<'a> Batch<'a> {
    pub fn new(transactions: impl Iterator<Item = &'a [HashedOperation]>) -> Self {
        let count = transactions.size_hint().1.unwrap_or(0);
        let counters = HashMap::with_capacity_and_hasher(count, Default::default());
        let mut batch = Self {
            steps: Vec::with_capacity(count),
            step_indices: Vec::with_capacity(count),
            keys: Vec::with_capacity(count),
            counters,
        };
        for ops in transactions {
            let step = batch.find_mergeable_step(ops).unwrap_or_else(|| batch.add_step(ops));
            batch.steps[step].repeats += 1;
            batch.step_indices.push(step);
        }
        batch
    }

    /// Finds an identical step after which no other step uses its counters, so that merging changes
    /// no verdict.
    fn find_mergeable_step(&self, ops: &[HashedOperation]) -> Option<usize> {
        let last_step =
            |op: &HashedOperation| self.counters.get(&op.counter).map(|&(_, step)| step);
        let step = last_step(ops.first()?)?;
        let is_last_use = ops[1..].iter().all(|op| last_step(op) == Some(step));
        (is_last_use && self.steps[step].ops == ops && ops.iter().all(HashedOperation::can_repeat))
            .then_some(step)
    }

    fn add_step(&mut self, ops: &'a [HashedOperation]) -> usize {
        let step = self.steps.len();
        self.steps.push(Step { ops, repeats: 0 });
        for op in ops {
            let counter = self.counters.entry(op.counter).or_insert_with(|| {
                self.keys.push(op);
                (self.keys.len() as u16, step)
            });
            counter.1 = step;
        }
        step
    }

    /// Appends the key count, keys and arguments of an `EVAL` to `command`.
    pub fn write_arguments(
        &self,
        command: &mut redis::Cmd,
        prefix: &str,
        now: Option<Millis>,
        margin: Duration,
    ) {
        // The indices in `keys`, from 1, of the sliding logs.
        let log_indices: Vec<u16> =
            (1..).zip(&self.keys).filter(|(_, op)| is_log(op)).map(|(index, _)| index).collect();
        command.arg(self.keys.len() + log_indices.len());
        let mut name = Vec::with_capacity(prefix.len() + 32);
        for op in &self.keys {
            name.clear();
            op.write_name(prefix, &mut name);
            command.arg(&name[..]);
        }
        for &index in &log_indices {
            name.clear();
            self.keys[usize::from(index) - 1].write_name(prefix, &mut name);
            name.extend_from_slice(CORRECTIONS_SUFFIX);
            command.arg(&name[..]);
        }
        let mut parameter_table = ParameterTable::default();
        let mut operations = Vec::with_capacity(6 * self.keys.len());
        for &Step { ops, repeats } in &self.steps {
            for (index, op) in ops.iter().enumerate() {
                let (quota, mut action) = if ops.len() == 1 {
                    (op.quota, op.action)
                } else {
                    get_merged_parameters(ops, index)
                };
                let (ticket, parameters) = (take_ticket(&quota, &mut action), (quota, action));
                let repeats = if index + 1 == ops.len() { repeats } else { 0 };
                let key_index = self.counters[&op.counter].0;
                let words = [key_index, parameter_table.intern(parameters), repeats];
                operations.extend_from_slice(words.map(u16::to_le_bytes).as_flattened());
                if ticket > 0 {
                    operations.extend_from_slice(&(ticket as f64).to_le_bytes());
                } else if is_log(op) {
                    let log_number = log_indices.partition_point(|&index| index <= key_index);
                    let corrections_index = (self.keys.len() + log_number) as u16;
                    operations.extend_from_slice(&corrections_index.to_le_bytes());
                }
            }
        }
        let times =
            [now.map_or(-1.0, |now| now.0 as f64), margin.as_millis() as f64].map(f64::to_le_bytes);
        let parameter_count = (parameter_table.indices.len() as u16).to_le_bytes();
        command.arg(
            [times.as_flattened(), &parameter_count, &parameter_table.bytes, &operations].concat(),
        );
    }

    /// Replays the transactions from the states in `reply`, and passes each one's verdicts and
    /// resulting states to `on_result`. Returns `None` if `reply` is malformed or disagrees with
    /// the replay.
    pub fn read_reply(
        &self,
        reply: &[u8],
        mut on_result: impl FnMut(&[HashedOperation], Verdicts, &TransactionEntries, Millis),
    ) -> Option<()> {
        let (words, []) = reply.as_chunks::<8>() else { return None };
        let ([now, script_passed], states) = words.split_first_chunk()?;
        let (now, mut states) = (Millis(decode_integer(now)), states.as_chunks::<4>().0.iter());
        let mut step_entries = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let mut entries = build_entries(step.ops);
            for (entry, op) in entries.iter_mut().zip(step.ops) {
                entry.counter = Some(read_state(op, states.next()?)?);
            }
            step_entries.push(entries);
        }
        let mut passed = 0;
        for &step in &self.step_indices {
            let (ops, entries, mut verdicts) =
                (self.steps[step].ops, &mut step_entries[step], Verdicts::new());
            // The state of an edit already includes that edit.
            let get_operation = |index: usize| {
                (
                    &ops[index].quota,
                    if ops[index].action.is_edit() { Action::Look(0) } else { ops[index].action },
                )
            };
            passed += u64::from(apply_all_or_nothing(entries, get_operation, now, &mut verdicts));
            for (_, verdict) in ops.iter().zip(&mut verdicts).filter(|(op, _)| op.action.is_edit())
            {
                (verdict.fit, verdict.wait_ms) = (Fit::Now, 0);
            }
            on_result(ops, verdicts, entries, now);
        }
        (passed == decode_integer(script_passed)).then_some(())
    }
}

fn is_log(op: &HashedOperation) -> bool {
    op.quota.algorithm() == Algorithm::SlidingWindowLog
}

/// The script charges a counter once per transaction: the sum of the costs, against the smallest
/// capacity.
fn get_merged_parameters(ops: &[HashedOperation], index: usize) -> (Quota, Action) {
    let op = &ops[index];
    let get_cost_and_capacity = |other: &HashedOperation| {
        Some((
            other.action.charge_cost().filter(|_| other.counter == op.counter)?,
            other.quota.capacity(),
        ))
    };
    let merged = ops
        .iter()
        .filter_map(get_cost_and_capacity)
        .reduce(|a, b| (a.0.saturating_add(b.0), a.1.min(b.1)));
    match merged.filter(|_| op.action.charge_cost().is_some()) {
        Some(_) if ops[..index].iter().any(|earlier| get_cost_and_capacity(earlier).is_some()) => {
            (op.quota, Action::Look(0))
        }
        Some((cost, capacity)) => (op.quota.with_max_capacity(capacity), op.action.with_cost(cost)),
        None => (op.quota, op.action),
    }
}

/// Returns the ticket if the algorithm needs it, and replaces it with 1, so that many holds share
/// one parameter set.
fn take_ticket(quota: &Quota, action: &mut Action) -> u64 {
    let (Action::Hold { ticket, .. }
    | Action::Adjust { ticket, .. }
    | Action::Renew { ticket, .. }) = action
    else {
        return 0;
    };
    let needs_ticket = quota.algorithm().is_bucket() || quota.algorithm() == Algorithm::Concurrent;
    let taken = if needs_ticket { *ticket } else { 0 };
    *ticket = taken.min(1);
    taken
}

/// The distinct pairs of quota and action in a batch, each of which the script decodes once.
#[derive(Default)]
struct ParameterTable {
    indices: HashMap<(Quota, Action), u16>,
    bytes: Vec<u8>,
}

impl ParameterTable {
    fn intern(&mut self, parameters @ (quota, action): (Quota, Action)) -> u16 {
        let next = self.indices.len() as u16 + 1;
        *self.indices.entry(parameters).or_insert_with(|| {
            let algorithm = match quota.algorithm() {
                Algorithm::TokenBucket | Algorithm::LeakyBucket => AlgorithmCode::Bucket,
                Algorithm::IntervalBucket => AlgorithmCode::Interval,
                Algorithm::FixedWindow => AlgorithmCode::Window,
                Algorithm::SlidingWindowCounter => AlgorithmCode::Counter,
                Algorithm::SlidingWindowLog => AlgorithmCode::Log,
                Algorithm::Concurrent => AlgorithmCode::Slots,
                Algorithm::Timer => AlgorithmCode::Timer,
                Algorithm::Custom(_) => unreachable!("`check_algorithm` rejects custom algorithms"),
            };
            let encode_cost = |cost: u64| match quota.algorithm() {
                Algorithm::Concurrent => cost.min(1),
                // As a double, a cost just above 2^53 would round down to a capacity that it
                // exceeds.
                _ if cost > quota.capacity() => 1 << 60,
                _ => cost,
            };
            let limit_debt = |debt: u64| if quota.count() == 0 { 0 } else { debt.min(MAX_EXACT) };
            let (opcode, [cost, time, ticket, change]) = match action {
                Action::Charge(cost) => (Opcode::Charge, [encode_cost(cost), 0, 0, 0]),
                Action::Hold { cost, ticket, for_ms } => {
                    (Opcode::Charge, [encode_cost(cost), for_ms, ticket, 0])
                }
                Action::Look(cost) => (Opcode::Look, [encode_cost(cost), 0, 0, 0]),
                Action::Expect(Phase::Running) => (Opcode::Running, [0; 4]),
                Action::Expect(Phase::Remembered) => (Opcode::Remembered, [0; 4]),
                Action::Expect(Phase::Stopped) => (Opcode::Stopped, [0; 4]),
                Action::Adjust { charged, owed, ticket, .. } if owed > charged => {
                    (Opcode::Overrun, [0, MAX_EXACT, ticket, limit_debt(owed - charged)])
                }
                Action::Overdraw(cost) => {
                    (Opcode::Overrun, [0, get_overdraft_ceiling(&quota), 0, limit_debt(cost)])
                }
                Action::Adjust { charged, owed, charged_at, ticket } => {
                    let charged = charged.min(get_max_refund(&quota));
                    (Opcode::Refund, [charged, charged_at.0, ticket, charged.saturating_sub(owed)])
                }
                Action::Renew { ticket, for_ms } => (Opcode::Renew, [0, for_ms, ticket, 0]),
                Action::Start(for_ms) => (Opcode::Start, [0, for_ms, 0, 0]),
                Action::Reset => (Opcode::Reset, [0; 4]),
                _ => unreachable!("the script has no opcode for {action:?}"),
            };
            let numbers = [
                quota.capacity(),
                quota.period_ms(),
                quota.count(),
                cost,
                time,
                ticket,
                change,
                quota.window_start_ms(),
            ];
            self.bytes.extend([algorithm as u8, opcode as u8]);
            self.bytes.extend_from_slice(
                numbers.map(|number| (number as f64).to_le_bytes()).as_flattened(),
            );
            next
        })
    }
}

fn decode_integer(double: &[u8; 8]) -> u64 {
    f64::from_le_bytes(*double) as u64
}

fn read_state(op: &HashedOperation, words: &[[u8; 8]; 4]) -> Option<OwnedCounter> {
    let [at, used, extra, fourth] = words.each_ref().map(decode_integer);
    let at = Some(Millis(at)).filter(|&at| at <= Millis::LATEST)?;
    let mut counter =
        OwnedCounter { state: State { at, used, extra }, extended: Default::default() };
    match op.quota.algorithm() {
        // A log is reduced to two hits: the usage that must expire for this cost to fit, and the
        // rest.
        Algorithm::SlidingWindowLog => {
            let hits = [(Millis(extra), fourth), (at, used.checked_sub(fourth)?)];
            hits.into_iter()
                .filter(|&(_, cost)| cost > 0)
                .for_each(|(at, cost)| counter.extended.log.push(at, cost));
        }
        // Slots are likewise reduced to two: the one that must expire, and the last.
        Algorithm::Concurrent => {
            let slots =
                [extra, fourth].map(|expiry| Reservation { id: 0, at: Millis(expiry), level: 0 });
            counter.reservations().0.extend(&slots[2 - used.min(2) as usize..]);
            counter.state.used = used.saturating_sub(2);
        }
        _ => {}
    }
    Some(counter)
}
