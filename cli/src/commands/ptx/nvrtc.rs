//! NVIDIA's compiler from CUDA C++ to PTX, which is a library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use opdock_cli::files::read_document;

use super::architecture::Architecture;
use super::tools::Tools;
use crate::stdio::complain;

type Program = *mut c_void;
type Strings = *const *const c_char;

// The signatures of `nvrtc.h`.
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetText = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type GetNumbers = unsafe extern "C" fn(*mut u32) -> c_int;

const OPTIONS: [&str; 3] = ["--std=c++17", "--device-as-default-execution-space", "-DCCCL_IGNORE_DEPRECATED_API"];

/// NVRTC 12.1 declares `__dp4a` and `__dp2a_*`, and leaves calls of them that no driver can resolve. Their header brings
/// many other names with it, so only a file with such a call gets it.
const DOT_PRODUCTS: [&str; 2] = ["_Z6__dp4a", "_Z9__dp2a_"];
const DEFINE_DOT_PRODUCTS: &str = "--pre-include=sm_61_intrinsics.hpp";

const MISSING_HEADER: &str =
    "; name a folder of headers with -I, and for a standard header write <cuda/std/...>, such as <cuda/std/cstdint>";

pub struct Nvrtc(ManuallyDrop<Library>);

struct Outcome {
    failed: bool,
    log: String,
    ptx: String,
}

impl Nvrtc {
    pub fn open(tools: &Tools) -> Result<Self> {
        let folder = tools.libraries();
        let open = |prefix: &str| -> Result<_> {
            let mut files = fs::read_dir(&folder)?.flatten();
            let file = files.find(|file| file.file_name().as_bytes().starts_with(prefix.as_bytes()));
            // SAFETY: this is NVIDIA's library, which the user has us install and run. It is never closed.
            Ok(ManuallyDrop::new(unsafe { Library::new(file.context("a library is missing")?.path()) }?))
        };
        // NVRTC opens its builtins by bare name, which finds them once they are loaded.
        let opened = open("libnvrtc-builtins.so").and_then(|_| open("libnvrtc.so"));
        opened.map(Self).with_context(|| format!("cannot open NVRTC in {}", folder.display()))
    }

    pub fn require_known(&self, architecture: &Architecture) -> Result<()> {
        let mut count = 0;
        // SAFETY: the second function writes as many numbers as the first says.
        let known = unsafe {
            self.0.get::<GetNumbers>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut known = vec![0; count as usize];
            self.0.get::<GetNumbers>("nvrtcGetSupportedArchs")?(known.as_mut_ptr());
            known
        };
        ensure!(
            known.contains(&architecture.number),
            "the compiler knows no architecture {architecture}, only {known:?}"
        );
        Ok(())
    }

    /// Its warnings and errors go to stderr.
    pub fn compile(&self, source: &Path, architecture: &Architecture, includes: &[PathBuf]) -> Result<String> {
        let text = CString::new(read_document(source)?).with_context(|| format!("{} is no text", source.display()))?;
        let name = CString::new(source.file_name().unwrap_or_default().as_bytes())?;
        let beside = source.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folders = [beside].into_iter().chain(includes.iter().map(PathBuf::as_path));
        let mut options: Vec<_> = OPTIONS.map(Vec::from).into();
        options.push(format!("--gpu-architecture=compute_{architecture}").into());
        options.extend(folders.map(|folder| [b"-I", folder.as_os_str().as_bytes()].concat()));

        let mut outcome = self.run(&name, &text, &options)?;
        let mut undefined = outcome.ptx.lines().filter(|line| line.starts_with(".extern .func"));
        if undefined.any(|line| DOT_PRODUCTS.iter().any(|name| line.contains(name))) {
            options.push(DEFINE_DOT_PRODUCTS.into());
            outcome = self.run(&name, &text, &options)?;
        }
        if !outcome.log.is_empty() {
            complain!("{}", outcome.log);
        }
        let advice = if outcome.log.contains("cannot open source file") { MISSING_HEADER } else { "" };
        ensure!(!outcome.failed, "{} does not compile{advice}", source.display());
        Ok(outcome.ptx + "\n")
    }

    fn run(&self, name: &CStr, text: &CStr, options: &[Vec<u8>]) -> Result<Outcome> {
        let options = options.iter().cloned().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which is used only between its creation and its destruction.
        unsafe {
            let create = self.0.get::<Create>("nvrtcCreateProgram")?;
            let status = create(&mut program, text.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null());
            ensure!(status == 0, "NVRTC cannot start on {} (error {status})", name.to_string_lossy());
            let failed =
                self.0.get::<Compile>("nvrtcCompileProgram")?(program, options.len() as c_int, options.as_ptr()) != 0;
            let outcome = Outcome { failed, log: self.read(program, "ProgramLog")?, ptx: self.read(program, "PTX")? };
            self.0.get::<Destroy>("nvrtcDestroyProgram")?(&mut program);
            Ok(outcome)
        }
    }

    /// # Safety
    /// The program must be alive.
    unsafe fn read(&self, program: Program, what: &str) -> Result<String> {
        let mut size = 0;
        // SAFETY: the second function writes as many bytes as the first says.
        let bytes = unsafe {
            self.0.get::<GetSize>(format!("nvrtcGet{what}Size").as_str())?(program, &mut size);
            let mut bytes = vec![0; size.max(1)];
            self.0.get::<GetText>(format!("nvrtcGet{what}").as_str())?(program, bytes.as_mut_ptr());
            bytes
        };
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim_end().into())
    }
}
