//! Scanning each part of a request, in every form in which an origin might decode it.

use bytes::Bytes;
use encoding_rs::{Decoder, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use umbra_rules::{
    Invalid, MAX_BUFFERED_BODY, Progress, ProviderCheck, ProviderLimits, Reason, Refusal, RuleRef,
    Scanner, Signed, StreamScan, Target,
};

use crate::canonical::tokens;
use crate::decompress::{DecodeError, Decompressor};
use crate::grpc;

/// The most bytes that are scanned before yielding to other tasks.
const SLICE: usize = 256 << 10;

/// Scans the URL, method and headers of a request, or the host name of a tunnel.
pub(crate) fn head(scanner: &mut Scanner, target: &Target, head: &Parts) -> Result<(), Refusal> {
    if target.request.is_none() {
        return scanner.scan_head("host name", target.endpoint.to_string().as_bytes());
    }
    let resource = head.uri.path_and_query().map_or("", |resource| resource.as_str());
    let url = format!("{}{resource}", target.endpoint);
    scanner
        .scan_signed(Signed::Url, url.as_bytes(), |scanner, url| scanner.scan_head("URL", url))?;
    scanner.scan_head("method", head.method.as_str().as_bytes())?;
    fields(scanner, "headers", &head.headers)
}

pub(crate) fn fields(
    scanner: &mut Scanner,
    place: &str,
    fields: &HeaderMap,
) -> Result<(), Refusal> {
    let mut line = Vec::new();
    for (name, value) in fields {
        // A pattern may be written for the value alone, anchored, or for the whole line.
        let mut scan = |scanner: &mut Scanner, value: &[u8]| {
            scanner.scan_head(place, value)?;
            line.clear();
            line.extend([name.as_str().as_bytes(), b": ", value].into_iter().flatten());
            scanner.scan_head(place, &line)
        };
        match *name == header::AUTHORIZATION {
            true => scanner.scan_signed(Signed::Header, value.as_bytes(), scan)?,
            false => scan(scanner, value.as_bytes())?,
        }
    }
    Ok(())
}

impl From<DecodeError> for Refusal {
    fn from(why: DecodeError) -> Self {
        Self::new(Reason::BodyUnscannable, format!("its body cannot be scanned: {why}"))
    }
}

/// Scans the body of one request as it streams.
pub(crate) struct Inspector {
    /// For a compressed body: its decompressor, and a scan of the compressed bytes themselves.
    compressed: Option<(Decompressor, StreamScan)>,
    grpc: Option<GrpcMessages>,
    plain: StreamScan,
    charsets: Vec<(Decoder, StreamScan)>,
    /// For a request to a model: its check, or the refusal to return if the body is not empty.
    provider: Option<Result<ProviderCheck, Refusal>>,
    /// The decompressed body, if a rule reads its fields and it is small enough.
    content: Option<Vec<u8>>,
    /// The progress of the scan of the compressed bytes.
    progress: Progress,
    /// The least advanced of all the other scans.
    inner_progress: Progress,
}

impl Inspector {
    pub(crate) fn new(
        scanner: &Scanner,
        headers: &HeaderMap,
        keep_content: bool,
        provider: Option<&ProviderLimits>,
    ) -> Result<Self, Refusal> {
        // Only S3 removes that framing, so a rule must not judge a body's fields without it.
        let decompressor = match is_aws_chunked(headers) && !keep_content && provider.is_none() {
            true => Some(Decompressor::aws_chunked(tokens(headers, &header::CONTENT_ENCODING))?),
            false => Decompressor::new(tokens(headers, &header::CONTENT_ENCODING))?,
        };
        let grpc = Decompressor::new(tokens(headers, &grpc::ENCODING))?;
        let decoder = |charset: &'static Encoding| {
            (charset.new_decoder_without_bom_handling(), scanner.stream())
        };
        Ok(Self {
            compressed: decompressor.map(|decompressor| (decompressor, scanner.stream())),
            grpc: grpc.map(|decompressor| GrpcMessages::new(decompressor, scanner.stream())),
            plain: scanner.stream(),
            charsets: charsets(headers)?.into_iter().map(decoder).collect(),
            provider: provider.map(|limits| provider_check(limits, headers)),
            content: keep_content.then(Vec::new),
            progress: Progress::Clean,
            inner_progress: Progress::Clean,
        })
    }

    pub(crate) fn memory(&self) -> usize {
        let compressed = self.compressed.iter().map(|(decompressor, _)| decompressor);
        let decompressors = compressed.chain(self.grpc.iter().map(|grpc| &grpc.decompressor));
        decompressors.map(Decompressor::memory).sum::<usize>()
            + self.content.as_ref().map_or(0, |_| MAX_BUFFERED_BODY)
    }

    /// Makes every scan buffer the whole body, so that a match of any length is found.
    pub(crate) fn gather(&mut self) {
        self.scans().for_each(StreamScan::gather);
    }

    pub(crate) fn content(&self) -> Option<&[u8]> {
        self.content.as_deref()
    }

    pub(crate) async fn push(&mut self, mut chunk: Bytes) -> Result<Progress, Refusal> {
        while !chunk.is_empty() {
            let slice = chunk.split_to(chunk.len().min(SLICE));
            match &mut self.compressed {
                None => self.read(slice).await?,
                Some((decompressor, scan)) => {
                    self.progress = scan.push(&slice)?;
                    decompressor.feed(slice);
                    while let Some(piece) = self.next_decompressed().await? {
                        self.read(piece).await?;
                    }
                }
            }
            tokio::task::consume_budget().await;
        }
        Ok(self.progress.max(self.inner_progress))
    }

    async fn next_decompressed(&mut self) -> Result<Option<Bytes>, DecodeError> {
        match &mut self.compressed {
            Some((decompressor, _)) => decompressor.next().await,
            None => Ok(None),
        }
    }

    async fn read(&mut self, plain: Bytes) -> Result<(), Refusal> {
        self.content.take_if(|content| content.len() + plain.len() > MAX_BUFFERED_BODY);
        if let Some(content) = &mut self.content {
            content.extend_from_slice(&plain);
        }
        let mut progress = self.plain.push(&plain)?;
        for (decoder, scan) in &mut self.charsets {
            let mut text =
                String::with_capacity(decoder.max_utf8_buffer_length(plain.len()).unwrap_or(0));
            // `text` has room for the worst case, and invalid input becomes replacement characters.
            let _ = decoder.decode_to_string(&plain, &mut text, false);
            progress = progress.max(scan.push(text.as_bytes())?);
        }
        if let Some(provider) = &mut self.provider {
            provider.as_mut().map_err(|refusal| refusal.clone())?.push(&plain)?;
        }
        if let Some(grpc) = &mut self.grpc {
            progress = progress.max(grpc.push(plain).await?);
        }
        self.inner_progress = progress;
        Ok(())
    }

    pub(crate) fn finish(&mut self) -> Result<(), Refusal> {
        if let Some((decompressor, _)) = &self.compressed {
            decompressor.finish()?;
        }
        self.scans().try_for_each(StreamScan::finish)?;
        if let Some(Ok(provider)) = &self.provider { provider.finish() } else { Ok(()) }
    }

    pub(crate) fn noted(&mut self) -> Vec<RuleRef> {
        self.scans().flat_map(|scan| scan.log_matches().to_vec()).collect()
    }

    fn scans(&mut self) -> impl Iterator<Item = &mut StreamScan> {
        (self.compressed.iter_mut().map(|(_, scan)| scan))
            .chain(self.grpc.iter_mut().map(|grpc| &mut grpc.scan))
            .chain(self.charsets.iter_mut().map(|(_, scan)| scan))
            .chain([&mut self.plain])
    }
}

/// Some of S3's clients announce the framing only in the header for the payload's hash.
fn is_aws_chunked(headers: &HeaderMap) -> bool {
    let is_streaming = |hash: String| hash.starts_with("streaming-") && hash.contains("-payload");
    tokens(headers, &header::CONTENT_ENCODING).any(|coding| coding == "aws-chunked")
        || tokens(headers, &HeaderName::from_static("x-amz-content-sha256")).any(is_streaming)
}

/// The check must see the same JSON as the provider, even if the provider ignores a header. So
/// brotli and deflate are refused: unlike with gzip and zstd, the same bytes can be valid JSON both
/// before and after decompression.
fn provider_check(limits: &ProviderLimits, headers: &HeaderMap) -> Result<ProviderCheck, Refusal> {
    let mut codings = tokens(headers, &header::CONTENT_ENCODING);
    if codings.any(|coding| coding == "br" || coding == "deflate") || !charsets(headers)?.is_empty()
    {
        return Err(limits.unreadable("it is not UTF-8, plain or under gzip or zstd"));
    }
    // The same bytes can be both valid JSON and a valid form, with different fields in each.
    if !is_json(headers) {
        return Err(limits.unreadable("its Content-Type is not application/json"));
    }
    Ok(limits.check())
}

/// Checks that every server would read the body as JSON in UTF-8, and not as a form.
pub(crate) fn require_json(headers: &HeaderMap) -> Result<(), Invalid> {
    match is_json(headers) && charsets(headers).is_ok_and(|others| others.is_empty()) {
        true => Ok(()),
        false => Err(Invalid("its Content-Type is not application/json, in UTF-8".into())),
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let [content_type] = &Vec::from_iter(tokens(headers, &header::CONTENT_TYPE))[..] else {
        return false;
    };
    let mut parts = content_type.split(';').map(str::trim).filter(|part| !part.is_empty());
    let is_json = |kind: &str| {
        kind == "application/json" || (kind.starts_with("application/") && kind.ends_with("+json"))
    };
    parts.next().is_some_and(is_json) && parts.all(|part| part.starts_with("charset="))
}

/// The charsets in which the body must also be scanned, because a key would not look like ASCII.
fn charsets(headers: &HeaderMap) -> Result<Vec<&'static Encoding>, Refusal> {
    let content_type =
        headers.get(header::CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let content_type = content_type.unwrap_or_default().to_ascii_lowercase();
    let parameters = content_type.split(';').filter_map(|parameter| parameter.split_once('='));
    let mut found = Vec::new();
    for (_, label) in parameters.filter(|(name, _)| name.trim() == "charset") {
        let label = label.trim().trim_matches('"');
        let encodings = match Encoding::for_label_no_replacement(label.as_bytes()) {
            None if label == "binary" => vec![],
            None => {
                let detail = "its body cannot be scanned: the gateway does not know its charset";
                return Err(Refusal::new(Reason::BodyUnscannable, detail));
            }
            Some(charset)
                if charset == UTF_8 || (charset == WINDOWS_1252 && label.contains("ascii")) =>
            {
                vec![]
            }
            // Servers differ on the byte order, whatever the label says.
            Some(charset) if charset == UTF_16LE || charset == UTF_16BE => vec![UTF_16LE, UTF_16BE],
            Some(charset) => vec![charset],
        };
        if !found.is_empty() && found != encodings {
            let detail = "it declares more than one charset";
            return Err(Refusal::new(Reason::AmbiguousRequest, detail));
        }
        found = encodings;
    }
    Ok(found)
}

/// Scans gRPC messages, which are compressed one by one.
struct GrpcMessages {
    framing: grpc::Framing,
    decompressor: Decompressor,
    scan: StreamScan,
    progress: Progress,
}

impl GrpcMessages {
    fn new(decompressor: Decompressor, scan: StreamScan) -> Self {
        Self { framing: grpc::Framing::default(), decompressor, scan, progress: Progress::Clean }
    }

    async fn push(&mut self, mut bytes: Bytes) -> Result<Progress, Refusal> {
        while let Some(part) = self.framing.next(&mut bytes) {
            if part.compressed {
                self.decompressor.feed(part.bytes);
                while let Some(piece) = self.decompressor.next().await? {
                    self.progress = self.scan.push(&piece)?;
                }
                if part.last {
                    self.decompressor.finish()?;
                    self.scan.finish()?;
                    self.progress = Progress::Clean;
                }
            }
        }
        Ok(self.progress)
    }
}

#[cfg(test)]
mod tests {
    use umbra_rules::{Layer, Policy, ProfileFile};

    use super::*;

    async fn passes(content_type: Option<&str>, body: &'static str) -> bool {
        let profile = br#"allowed_destinations = [{ host = "a.test", model_api = "anthropic" }]"#;
        let items = ProfileFile::parse(profile).unwrap().items;
        let policy = Policy::compose(&[Layer::new("p".parse().unwrap(), &items)]);
        let target =
            Target::from_url("POST".parse().unwrap(), "https://a.test/").unwrap().0.unwrap();
        let rules = policy.decide(&target).unwrap();
        let headers = content_type.map(|it| (header::CONTENT_TYPE, it.parse().unwrap()));
        let headers = HeaderMap::from_iter(headers);
        let scanner = policy.scanner(&target.endpoint.host);
        let mut inspector =
            Inspector::new(&scanner, &headers, false, rules.provider_limits()).unwrap();
        inspector.push(body.into()).await.is_ok() && inspector.finish().is_ok()
    }

    #[tokio::test]
    async fn a_body_for_a_model_must_be_json_by_its_type_too() {
        let both = r#"{"a": "&mcp_servers[0][url]=https://b.test&"}"#;
        assert!(passes(Some("application/json"), both).await);
        assert!(passes(Some("Application/JSON; charset=utf-8"), both).await);
        for content_type in [
            None,
            Some("application/x-www-form-urlencoded"),
            Some("multipart/form-data; boundary=a"),
            Some("application/json, multipart/form-data"),
            Some("application/json; boundary=a"),
        ] {
            assert!(!passes(content_type, both).await, "{content_type:?}");
            assert!(passes(content_type, "").await);
        }
    }
}
