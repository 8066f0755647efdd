//! Answers one client's requests. An error in a request goes to the client; one in the protocol ends
//! the session.

use std::collections::HashMap;
use std::io::{self, Read};

use packrt::{
    DataType, Device, Error, ErrorKind, Function, Result, Stream, Tensor, Value, registry,
};

use crate::handles::{self, Handles};
use crate::link::{Link, exception};
use crate::wire::{self, Dialect, Item, TensorView, code, invalid};

const VERSION: &str = "0.8.0";

pub(crate) struct Session<'a> {
    link: Link<'a>,
    handles: Handles,
    /// The stream that each device had before the client chose another.
    default_streams: HashMap<Device, Stream>,
}

/// A null pointer may also travel as none.
fn handle(item: &Item<'_>) -> Result<u64> {
    match item {
        Item::None => Ok(0),
        Item::Pointer(handle) => Ok(*handle),
        _ => Err(invalid(format!("expected a handle, got {item:?}"))),
    }
}

impl<'a> Session<'a> {
    pub(crate) fn serve(link: Link<'a>) -> Result<()> {
        let mut session =
            Self { link, handles: Handles::default(), default_streams: HashMap::new() };
        loop {
            match session.link.next_packet()? {
                code::SHUT_DOWN => return Ok(()),
                code::START => session.start(),
                code::CALL => session.call(),
                code::COPY_IN => session.copy_in(),
                code::COPY_OUT => session.copy_out(),
                request @ code::GET_GLOBAL..=code::GET_STREAM => session.request(request),
                other => Err(invalid(format!("expected the code of a request, got {other}"))),
            }?;
        }
    }

    fn answer(&self, outcome: Result<Vec<Item<'_>>>, dialect: Dialect) -> Result<()> {
        self.link.send(&[&match outcome {
            Ok(items) => wire::packet(code::RETURN, &items, dialect),
            Err(error) => exception(&error.to_string(), dialect),
        }])
    }

    fn start(&mut self) -> Result<()> {
        let packet = self.link.rest()?;
        let list = &mut &packet[..];
        let version = String::from_utf8_lossy(wire::text(list)?);
        let refusal = match (&*version, *list) {
            // An empty list is the same in both dialects, as the client's own is not yet known.
            (VERSION, [0, 0, 0, 0]) => return self.answer(Ok(Vec::new()), Dialect::Ffi),
            (VERSION, _) => "this server does not pass a session on to another".into(),
            _ => format!("expected version {VERSION} of the protocol, got {version:?}"),
        };
        let dialect = self.link.dialect(list)?;
        self.answer(Err(Error::new(ErrorKind::UNSUPPORTED, refusal)), dialect)
    }

    fn call(&mut self) -> Result<()> {
        let (function, list) = (wire::word(&mut self.link.packet)?, self.link.rest()?);
        let dialect = self.link.dialect(&list)?;
        let items = wire::items(&list, dialect)?;
        let call = || {
            let convert = |(position, item)| {
                self.handles
                    .value(item, dialect)
                    .map_err(|error| error.context(format_args!("argument {position}")))
            };
            let args = items.iter().enumerate().map(convert).collect::<Result<Vec<_>>>()?;
            self.handles.get(function)?.get::<Function>()?.call::<Value>(&args)
        };
        match call() {
            Ok(result) => {
                let items = self.handles.result(&result, dialect);
                self.answer(items, dialect)
            }
            Err(error) => self.answer(Err(error), dialect),
        }
    }

    /// The bytes that a copy's packet names.
    fn copied_bytes(&mut self) -> Result<(usize, Result<Tensor>)> {
        let (view, len) =
            (wire::tensor(&mut self.link.packet)?, wire::word(&mut self.link.packet)? as usize);
        Ok((len, self.handles.view(&view, &[len], DataType::U8)))
    }

    fn copy_in(&mut self) -> Result<()> {
        let (len, target) = self.copied_bytes()?;
        let (left, packet) = (self.link.packet.limit(), &mut self.link.packet);
        if left != len as u64 {
            return Err(invalid(format!("expected {len} bytes to copy, got {left}")));
        }
        let outcome = target.and_then(|target| {
            // Memory that offers a slice is filled straight from the socket.
            if let Ok(mut bytes) = target.write::<u8>() {
                return Ok(packet.read_exact(&mut bytes)?);
            }
            let staged = Tensor::empty([len], DataType::U8, Device::CPU)?;
            packet.read_exact(&mut staged.write::<u8>()?)?;
            target.copy_from(&staged).and_then(|()| target.device().synchronize())
        });
        io::copy(packet, &mut io::sink())?;
        self.link.expect_end()?;
        let dialect = self.link.dialect(&[0; 4])?;
        self.answer(outcome.map(|()| vec![Item::None]), dialect)
    }

    fn copy_out(&mut self) -> Result<()> {
        let (len, source) = self.copied_bytes()?;
        self.link.expect_end()?;
        let readable = source.and_then(|source| {
            if source.read::<u8>().is_ok() { Ok(source) } else { source.copy_to(Device::CPU) }
        });
        match readable {
            Ok(source) => {
                let header =
                    [&(len as u64 + 4).to_le_bytes()[..], &code::COPIED.to_le_bytes()].concat();
                self.link.send(&[&header, &source.read::<u8>()?])
            }
            Err(error) => {
                let dialect = self.link.dialect(&[0; 4])?;
                self.answer(Err(error), dialect)
            }
        }
    }

    fn request(&mut self, request: i32) -> Result<()> {
        let list = self.link.rest()?;
        let dialect = self.link.dialect(&list)?;
        let items = wire::items(&list, dialect)?;
        if let (code::GET_ATTRIBUTE, [Item::Device(device), Item::Int(attribute)]) =
            (request, &items[..])
        {
            let ask = registry::get("runtime.GetDeviceAttr")?;
            return match ask.call::<Value>((device.kind().code(), device.index(), attribute)) {
                Ok(value) => {
                    self.answer(handles::plain(&value, dialect).map(Vec::from_iter), dialect)
                }
                Err(error) => self.answer(Err(error), dialect),
            };
        }
        let outcome = self.carry_out(request, &items, dialect);
        self.answer(outcome.map(|handle| vec![handle.map_or(Item::None, Item::Pointer)]), dialect)
    }

    /// Gives the handle of what the request has made or found.
    fn carry_out(
        &mut self,
        request: i32,
        items: &[Item<'_>],
        dialect: Dialect,
    ) -> Result<Option<u64>> {
        let handles = &mut self.handles;
        match (request, items) {
            (code::GET_GLOBAL, [Item::Text(name)]) => {
                // SAFETY: whoever runs the server trusts its clients with native code.
                let found = unsafe { registry::get_unchecked(&String::from_utf8_lossy(name)) };
                return Ok(found.ok().map(|function| handles.hold(function.into())));
            }
            (code::ALLOCATE, [Item::Device(device), Item::Int(bytes), ..]) => {
                return Ok(Some(
                    handles.hold(Tensor::empty([*bytes as usize], DataType::U8, *device)?.into()),
                ));
            }
            (code::ALLOCATE_IN_SCOPE, [Item::Tensor(view), scope]) => {
                return Ok(Some(handles.hold(allocate(view, scope, dialect)?.into())));
            }
            (code::CREATE_STREAM, [Item::Device(device)]) => {
                return Ok(Some(handles.hold_stream(Stream::new(*device)?)));
            }
            (code::GET_STREAM, [Item::Device(device)]) => {
                return Ok(handles.handle_of(&Stream::current(*device)?));
            }
            (code::FREE_HANDLE, [held, ..]) | (code::FREE | code::FREE_STREAM, [_, held]) => {
                handles.release(handle(held)?)
            }
            (code::SET_DEVICE, [Item::Device(device)]) => drop(device.info()?),
            (code::SYNCHRONIZE, [Item::Device(device), stream]) => match handle(stream)? {
                0 => device.synchronize()?,
                stream => handles.stream(stream)?.synchronize()?,
            },
            (code::SET_STREAM, [Item::Device(device), stream]) => {
                let default =
                    self.default_streams.entry(*device).or_insert(Stream::current(*device)?);
                match handle(stream)? {
                    0 => &*default,
                    stream => handles.stream(stream)?,
                }
                .make_current()?;
            }
            (code::COPY_WITHIN, [Item::Tensor(from), Item::Tensor(to), _]) => {
                // As in TVM, the two only need to have the same size.
                let bytes = |view| {
                    handles
                        .tensor(view, dialect)
                        .and_then(|whole| whole.view([whole.byte_len()], DataType::U8, 0))
                };
                bytes(to)?.copy_from(&bytes(from)?)?;
            }
            _ => {
                return Err(invalid(format!(
                    "the request {request} cannot take these {} values",
                    items.len()
                )));
            }
        }
        Ok(None)
    }
}

/// Classic code gives a whole byte to an element that is narrower, so there is room for that.
fn allocate(view: &TensorView, scope: &Item<'_>, dialect: Dialect) -> Result<Tensor> {
    if let Item::Text(scope) = scope
        && !matches!(*scope, b"" | b"global")
    {
        let message = format!("expected the memory scope `global`, got `{}`", scope.escape_ascii());
        return Err(Error::new(ErrorKind::UNSUPPORTED, message));
    }
    let dtype = handles::dtype(view.dtype, dialect)?;
    let item = (usize::from(dtype.bits()) * usize::from(dtype.lanes())).div_ceil(8);
    let bytes = view.shape.iter().fold(item, |bytes, extent| bytes.saturating_mul(*extent));
    Tensor::empty([bytes], DataType::U8, view.device)
}
