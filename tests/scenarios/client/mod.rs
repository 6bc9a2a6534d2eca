mod bootstrap;
mod connections;
mod peers;
mod topics;
