//! Writing and reading the header of a frame, as little-endian words.

use estafet_btl::{MAX_HEADER, RemoteKey};

const WORD: usize = size_of::<u64>();

/// The kind and the header of a frame.
#[derive(Clone, Copy)]
pub struct Header {
    kind: u8,
    len: u8,
    bytes: [u8; MAX_HEADER],
}

impl Header {
    /// One that starts with `words`.
    #[inline]
    pub fn new(kind: u8, words: &[u64]) -> Self {
        Self { kind, len: 0, bytes: [0; MAX_HEADER] }.with_words(words)
    }

    /// A copy of one that has arrived, which a transport keeps within [`MAX_HEADER`].
    pub(crate) fn copied(kind: u8, bytes: &[u8]) -> Option<Self> {
        (bytes.len() <= MAX_HEADER).then(|| Self::new(kind, &[]).with_bytes(bytes))
    }

    /// The same, followed by `bytes`.
    #[inline]
    pub fn with_bytes(mut self, bytes: &[u8]) -> Self {
        self.bytes[usize::from(self.len)..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len() as u8;
        self
    }

    /// The same, followed by `words`.
    #[inline]
    pub fn with_words(self, words: &[u64]) -> Self {
        words.iter().fold(self, |header, word| header.with_bytes(&word.to_le_bytes()))
    }

    /// The same, followed by `key` if there is one.
    #[inline]
    pub fn with_key(self, key: Option<RemoteKey>) -> Self {
        key.map_or(self, |key| self.with_words(&[key.address, key.key]))
    }

    /// Its kind.
    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.kind
    }

    /// Its bytes.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// Reads the fields of a header in order. Each method returns `None` if its field is not there.
pub struct HeaderReader<'a>(pub &'a [u8]);

impl HeaderReader<'_> {
    /// Any word.
    #[inline]
    pub fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }

    /// A length or an offset. No buffer is longer than `isize::MAX`, so the sum of two cannot overflow.
    #[inline]
    pub fn size(&mut self) -> Option<usize> {
        isize::try_from(self.word()?).ok().map(isize::cast_unsigned)
    }

    /// A key, if that is exactly what is left.
    #[inline]
    pub fn key(&mut self) -> Option<RemoteKey> {
        (self.words_left() == 2).then_some(())?;
        Some(RemoteKey { address: self.word()?, key: self.word()? })
    }

    /// How many whole words have not been read.
    #[inline]
    pub fn words_left(&self) -> usize {
        self.0.len() / WORD
    }
}
