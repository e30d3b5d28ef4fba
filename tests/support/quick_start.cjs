// The CDK checks each template with WebAssembly. Optimizing that costs more CPU time than it saves.
require("node:v8").setFlagsFromString("--no-wasm-tier-up --no-wasm-dynamic-tiering");
