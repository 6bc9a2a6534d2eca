mod bootstrap;
mod peers;
mod topics;
