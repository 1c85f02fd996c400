//! Reading ahead in a body that has not been forwarded yet. What is read stays queued for the origin.

use http::header;
use http::request::Parts;
use tokio::time::timeout;
use umbra_rules::{Invalid, MAX_PUSH_COMMANDS, Push, Refusal};

use super::{HOLD_TIMEOUT, Upload, too_slow};
use crate::canonical::tokens;
use crate::decompress::Decompressor;
use crate::failure::Failure;
use crate::resources::Resources;

/// The outer error ends the request. The inner one only says that the body cannot be read.
type Peeked<T> = Result<Result<T, Invalid>, Failure>;

/// The memory of a queued frame, besides its data. It bounds a body that arrives a byte at a time.
const FRAME_OVERHEAD: usize = 64;

impl Upload {
    /// The commands at the start of a git push.
    pub(crate) async fn peek_push(&mut self, resources: &Resources, head: &Parts) -> Peeked<Push> {
        let mut push = Push::default();
        let mut has_ended = Ok(false);
        let is_enough = |body: &[u8]| {
            has_ended = push.read(body);
            has_ended != Ok(false)
        };
        let peeked = self.peek(resources, head, MAX_PUSH_COMMANDS, is_enough).await?;
        let cut_short = || Invalid("it ends before its commands do".into());
        Ok(peeked
            .and(has_ended)
            .and_then(|has_ended| has_ended.then_some(push).ok_or_else(cut_short)))
    }

    /// The whole body, decompressed.
    pub(crate) async fn peek_whole(
        &mut self,
        resources: &Resources,
        head: &Parts,
        limit: usize,
    ) -> Peeked<Vec<u8>> {
        self.peek(resources, head, limit, |_| false).await
    }

    /// Reads until the decompressed body so far satisfies `is_enough`, or ends.
    async fn peek(
        &mut self,
        resources: &Resources,
        head: &Parts,
        limit: usize,
        is_enough: impl FnMut(&[u8]) -> bool,
    ) -> Peeked<Vec<u8>> {
        // A server may ignore the header. Only with these codings can the same bytes make sense both
        // before and after decompression.
        if tokens(&head.headers, &header::CONTENT_ENCODING).any(|it| it == "br" || it == "deflate")
        {
            return Ok(Err(Invalid("its body is not plain, or under gzip or zstd".into())));
        }
        let decompressor = Decompressor::new(tokens(&head.headers, &header::CONTENT_ENCODING));
        let decompressor = decompressor.map_err(Refusal::from)?;
        if self.source.is_some() {
            self.peek_memory = Some(resources.reserve(2 * limit).await?);
        }
        let copy = decompressor.as_ref().map_or(0, |it| it.memory() + limit);
        let _memory = resources.reserve(copy).await?;
        let reading = self.read_ahead(resources, decompressor, limit, is_enough);
        timeout(HOLD_TIMEOUT, reading).await.map_err(|_| too_slow())?
    }

    async fn read_ahead(
        &mut self,
        resources: &Resources,
        mut decompressor: Option<Decompressor>,
        limit: usize,
        mut is_enough: impl FnMut(&[u8]) -> bool,
    ) -> Peeked<Vec<u8>> {
        let too_large = || Err(Invalid(format!("that takes more than {} MiB", limit >> 20)));
        let mut body = Vec::new();
        let mut queued = 0;
        for index in 0.. {
            while index == self.ready.len() && self.source.is_some() {
                self.read(resources, true).await?;
            }
            let Some(data) = self.ready.get(index).and_then(|frame| frame.data_ref().cloned())
            else {
                break;
            };
            queued += data.len() + FRAME_OVERHEAD;
            let mut plain = match &mut decompressor {
                Some(decompressor) => {
                    decompressor.feed(data);
                    decompressor.next().await.map_err(Refusal::from)?
                }
                None => Some(data),
            };
            while let Some(piece) = plain.take() {
                body.extend_from_slice(&piece);
                if is_enough(&body) {
                    return Ok(Ok(body));
                } else if body.len() > limit {
                    return Ok(too_large());
                } else if let Some(decompressor) = &mut decompressor {
                    plain = decompressor.next().await.map_err(Refusal::from)?;
                }
            }
            if queued > 2 * limit {
                return Ok(too_large());
            }
        }
        decompressor.as_ref().map_or(Ok(()), Decompressor::finish).map_err(Refusal::from)?;
        Ok(Ok(body))
    }
}
