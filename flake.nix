{
  description = "Tidegate, an exact, fast rate limiter";

  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";
    # The Rust in nixpkgs can be older than Cargo.toml requires.
    rust-overlay = {
      url = "github:oxalica/rust-overlay";
      inputs.nixpkgs.follows = "nixpkgs";
    };
  };

  outputs =
    { self, nixpkgs, rust-overlay }:
    let
      inherit (nixpkgs) lib;
      server = (lib.importTOML ./crates/tidegate-server/Cargo.toml).package;
      workspace = (lib.importTOML ./Cargo.toml).workspace.package;

      packageFor =
        pkgs:
        let
          rust = (rust-overlay.lib.mkRustBin { } pkgs).stable.latest.minimal;
          platform = pkgs.makeRustPlatform { cargo = rust; rustc = rust; };
        in
        platform.buildRustPackage {
          pname = "tidegate";
          inherit (workspace) version;
          src = self;
          cargoLock.lockFile = ./Cargo.lock;
          buildType = "dist";
          cargoBuildFlags = [ "--package" server.name ];
          # The tests need Redis, databases, proxies and a browser.
          doCheck = false;
          meta = {
            inherit (server) description;
            license = lib.licenses.asl20;
            mainProgram = "tidegate";
          };
        };
    in
    {
      packages = lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (system: {
        default = packageFor nixpkgs.legacyPackages.${system};
      });
    };
}
