//! Compares the store with the memory store on seeded random timelines of every algorithm and
//! action.

use super::{Harness, RATE_ALGORITHMS, TestResult, expect_eq, send};
use crate::clock::{Clock, Millis};
use crate::store::{Action, MemoryStore, Meter, Phase};

const ROUND_COUNT: usize = 25;

/// A hold that may be settled or renewed.
#[derive(Clone, Copy)]
struct OpenHold {
    cost: u64,
    ticket: u64,
    at: Millis,
}

struct Timeline {
    random: fastrand::Rng,
    /// One rule on two plans, which share its counters.
    plans: [Meter; 2],
    slots: Meter,
    timer: Meter,
    open_holds: Vec<OpenHold>,
}

pub async fn test_memory_parity(harness: &Harness) -> TestResult {
    let (memory, mut time) = (MemoryStore::new().with_clock(harness.clock.clone()), 0);
    for (seed, algorithm) in (0..).zip([RATE_ALGORITHMS; 2].as_flattened()) {
        let (key, name) = (format!("{seed}"), algorithm.name());
        let mut timeline = Timeline {
            random: fastrand::Rng::with_seed(seed),
            plans: [12, 20].map(|count| harness.create_rate_meter(count, "1s", *algorithm)),
            slots: harness.create_concurrency_meter(3),
            timer: harness.create_timer(700),
            open_holds: Vec::new(),
        };
        for _ in 0..ROUND_COUNT {
            let max_step_ms = if timeline.random.u8(..8) == 0 { 2_500 } else { 200 };
            time += timeline.random.u64(..max_step_ms);
            // A round's transactions are sent concurrently, so that a store can batch them.
            let (now, mut sent) = (harness.set_time(time).clock.now(), Vec::new());
            for _ in 0..timeline.random.u8(1..6) {
                let actions = timeline.generate_transaction(now);
                let expected = send(&memory, key.as_bytes(), &actions).await?;
                timeline.record_hold(&actions, crate::store::all_fit(&expected), now);
                sent.push((harness.send(0, key.as_bytes(), &actions), expected, actions));
            }
            for (reply, expected, actions) in sent {
                let actions: Vec<_> = actions.iter().map(|&(_, action)| action).collect();
                expect_eq(
                    format!("the result of {actions:?} in a timeline with a {name}"),
                    reply.await?,
                    expected,
                )?;
            }
        }
    }
    Ok(())
}

impl Timeline {
    /// Returns a random transaction of a kind that a gate sends.
    fn generate_transaction(&mut self, now: Millis) -> Vec<(Meter, Action)> {
        let Self { random, plans, slots, timer, open_holds } = self;
        let (rate, slots, timer) = (plans[usize::from(random.u8(..6) == 0)], *slots, *timer);
        let cost = if random.u8(..10) == 0 { random.u64(..24) } else { random.u64(1..5) };
        let (ticket, for_ms) = (random.u64(1..1 << 53), random.u64(1..1_500));
        let unbanned = (timer, Action::Expect(Phase::Stopped));
        match (random.u8(..20), open_holds.len()) {
            (0, _) => vec![(rate, Action::Reset), (slots, Action::Reset), (timer, Action::Reset)],
            (1, _) => vec![(timer, Action::Start(for_ms / 4))],
            (2, _) => vec![(rate, Action::Look(cost)), (slots, Action::Look(1))],
            (3, _) => vec![(rate, Action::refund(cost, now))],
            (4..6, _) => vec![unbanned, (rate, Action::Charge(cost))],
            (6..11, _) => vec![
                (rate, Action::Hold { cost, ticket, for_ms }),
                (slots, Action::Hold { cost: 1, ticket, for_ms }),
            ],
            (11, count @ 1..) => {
                vec![(
                    slots,
                    Action::Renew { ticket: open_holds[random.usize(..count)].ticket, for_ms },
                )]
            }
            (12..16, count @ 1..) => {
                let OpenHold { cost: charged, ticket, at } =
                    open_holds.remove(random.usize(..count));
                let adjust =
                    |charged, owed| Action::Adjust { charged, owed, charged_at: at, ticket };
                vec![(rate, adjust(charged, cost / 2)), (slots, adjust(1, 1))]
            }
            (16, _) => vec![(rate, Action::Overdraw(cost))],
            _ => vec![(rate, Action::Charge(cost))],
        }
    }

    fn record_hold(&mut self, actions: &[(Meter, Action)], is_admitted: bool, at: Millis) {
        if let (Action::Hold { cost, ticket, .. }, true) = (actions[0].1, is_admitted) {
            self.open_holds.push(OpenHold { cost, ticket, at });
        }
    }
}
