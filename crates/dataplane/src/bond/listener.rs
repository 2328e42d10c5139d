//! Which broadcasts and multicasts one pod on an uplink is known to need.

use super::{
    balance::mix,
    flood::FloodClock,
    topic::{ListenKey, Topic, TopicKind},
};
use crate::cell::AtomicWord;

/// The most addresses and groups of one pod that are filtered for. With more, it hears everything.
pub const MAX_LISTEN_KEYS: usize = 26;
const CACHE_WORDS: usize = 16;

/// A key's place that has never been used, which ends the list, and one that is free again.
const UNUSED: u64 = 0;
const FREED: u64 = 1;

/// How much of what it has not asked for a pod hears.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filtering {
    Off = 0,
    On = 1,
    /// It is promiscuous, or takes all multicast.
    AllGroups = 2,
}

/// How a pod stands to one frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    None = 0,
    Wants = 1,
    /// It has the address that the frame is about, or is in its group.
    Holds = 2,
}

/// All zeros is a pod of which nothing is known, and which hears everything.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Listener {
    filtering: AtomicWord,
    /// The IGMP and MLD reports that the pod has sent, and how many of them the keys account for.
    reports: AtomicWord,
    reports_read: AtomicWord,
    keys: [AtomicWord; MAX_LISTEN_KEYS],
    /// For the copies that the pod causes.
    pub clock: FloodClock,
    /// For those of what comes from the wire. A VLAN uses that of its first pod.
    pub wire_clock: FloodClock,
    /// How many copies the pod has caused.
    pub copies: AtomicWord,
    /// A bit for each neighbour that the pod has resolved or answered. Others may share the bit.
    cached: [AtomicWord; CACHE_WORDS],
}

crate::abi::assert_layout!(Listener, 384, {
    filtering: 0, reports: 8, reports_read: 16, keys: 24, clock: 232, wire_clock: 240, copies: 248,
    cached: 256,
});

impl Listener {
    #[inline(always)]
    pub fn interest(&self, topic: Topic) -> Interest {
        let (kind, filtering) = (topic.kind(), self.filtering.get());
        if kind == TopicKind::General {
            return Interest::None;
        }
        if self.has(topic.key()) {
            return Interest::Holds;
        }
        let wants = filtering == Filtering::Off as u64
            || match kind {
                TopicKind::Announcement => {
                    let (word, bit) = self.cache_bit(topic.key());
                    word.get() & bit != 0
                }
                TopicKind::Group => filtering == Filtering::AllGroups as u64 || self.has_reported(),
                TopicKind::Switches => filtering == Filtering::AllGroups as u64,
                _ => false,
            };
        if wants { Interest::Wants } else { Interest::None }
    }

    #[inline(always)]
    fn has(&self, key: ListenKey) -> bool {
        for word in &self.keys {
            match word.get() {
                UNUSED => return false,
                found if found == key.0 => return true,
                _ => {}
            }
        }
        false
    }

    #[inline(always)]
    fn cache_bit(&self, key: ListenKey) -> (&AtomicWord, u64) {
        let hash = mix((key.0 ^ key.0 >> 24) as u32) as usize;
        (&self.cached[hash / 64 % CACHE_WORDS], 1 << (hash % 64))
    }

    /// Two CPUs can lose each other's bit. The pod then hears that neighbour's announcements
    /// with everybody else.
    #[inline(always)]
    pub fn note_neighbour(&self, key: ListenKey) {
        let (word, bit) = self.cache_bit(key);
        word.set(word.get() | bit);
    }

    /// The pod may have joined a group, and hears all groups until the agent has looked.
    #[inline(always)]
    pub fn note_report(&self) {
        self.reports.add(1);
    }

    #[inline(always)]
    pub fn has_reported(&self) -> bool {
        self.reports.get() != self.reports_read.get()
    }

    /// Replaces the keys with those that `read` finds, which must all differ. One that stays
    /// keeps its place, so the programs never miss it.
    pub fn update<E, K: AsRef<[ListenKey]>>(
        &self,
        read: impl FnOnce() -> Result<(Filtering, K), E>,
    ) -> Result<(), E> {
        let reports = self.reports.get();
        let (filtering, keys) = read()?;
        let keys = keys.as_ref();
        let fits = keys.len() <= MAX_LISTEN_KEYS;
        if !fits {
            self.filtering.set(Filtering::Off as u64);
        }
        for word in &self.keys {
            if word.get() != UNUSED && !keys.contains(&ListenKey(word.get())) {
                word.set(FREED);
            }
        }
        let free = self.keys.iter().filter(|word| word.get() <= FREED);
        for (word, key) in free.zip(keys.iter().filter(|key| !self.has(**key))) {
            word.set(key.0);
        }
        if fits {
            self.filtering.set(filtering as u64);
        }
        self.reports_read.set(reports);
        Ok(())
    }
}
