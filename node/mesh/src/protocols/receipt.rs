//! Carrying a receipt, which may be larger than a frame, from a gateway to a device.

use crate::wire::PAGE;
use crate::{Link, MeshError, Responder};

impl Responder<String> {
    /// Sends `text` in pages, and then an empty one.
    pub async fn send_pages(mut self, mut text: &str) -> Result<(), MeshError> {
        loop {
            let (page, rest) = text.split_at(text.floor_char_boundary(PAGE));
            self.send(Ok(page.into())).await?;
            if page.is_empty() {
                return Ok(());
            }
            text = rest;
        }
    }
}

impl Link {
    /// The gateway's receipt for `commit`, of up to `limit` bytes, or `None` if it knows no such push.
    pub async fn receipt(&self, commit: &str, limit: usize) -> Result<Option<String>, MeshError> {
        let mut pages = self.request_receipt(commit.into()).await?;
        let mut text = String::new();
        while text.len() <= limit {
            match pages.receive().await? {
                page if page.is_empty() => return Ok(Some(text).filter(|text| !text.is_empty())),
                page => text += &page,
            }
        }
        Err(MeshError::Protocol(format!("the receipt is larger than {} MiB", limit >> 20)))
    }
}
