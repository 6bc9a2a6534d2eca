mod bootstrap;
mod connections;
mod peers;
