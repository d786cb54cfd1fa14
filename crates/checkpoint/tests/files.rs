#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Seek, Write};

use vramp_checkpoint::{Error, Range, Tuning, header, transfer};

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file.rewind().unwrap();
    file
}

fn read_to(buffer: &mut [u8], file: &File, offset: u64, piece_bytes: usize) -> Result<(), Error> {
    let address = buffer.as_mut_ptr().expose_provenance() as u64;
    let range = Range { file, offset, bytes: buffer.len(), gpu: None, address };
    let tuning =
        Tuning { threads: 4.try_into().unwrap(), piece_bytes: piece_bytes.try_into().unwrap() };
    // SAFETY: the buffer is borrowed for the call.
    unsafe { transfer(&[range], tuning, &mut || false) }
}

#[test]
fn a_range_arrives_whole_and_its_neighbours_stay() {
    let contents: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
    let file = file_of(&contents);
    for bytes in [0, 1, 63, 64, 65, 4096, 4993] {
        let mut buffer = vec![255; bytes + 2];
        read_to(&mut buffer[1..=bytes], &file, 7, 64).unwrap();
        assert_eq!(buffer, [&[255], &contents[7..7 + bytes], &[255]].concat());
    }
}

#[test]
fn a_range_past_the_end_is_an_error() {
    let result = read_to(&mut [0; 100], &file_of(&[1; 100]), 1, 16);
    assert!(matches!(result, Err(Error::Read(_))));
}

fn safetensors(shape: usize, data_bytes: usize) -> Vec<u8> {
    let text = format!(r#"{{"w":{{"dtype":"BF16","shape":[{shape}],"data_offsets":[0,6]}}}}"#);
    [&(text.len() as u64).to_le_bytes(), text.as_bytes(), &vec![0; data_bytes]].concat()
}

#[test]
fn a_header_gives_offsets_from_the_start_of_the_file() {
    let bytes = safetensors(3, 6);
    let (name, dtype, offset) = ("w".into(), "BF16".into(), bytes.len() as u64 - 6);
    let entry = header::Entry { name, dtype, shape: vec![3], offset, bytes: 6 };
    assert_eq!(header::read(file_of(&bytes)).unwrap(), [entry]);
}

#[test]
fn a_header_must_agree_with_itself_and_with_the_file() {
    let read = |bytes: &[u8]| header::read(file_of(bytes));
    assert!(matches!(read(&safetensors(4, 6)), Err(header::Error::Invalid(_))));
    assert!(matches!(read(&safetensors(3, 7)), Err(header::Error::Length { .. })));
    assert!(matches!(read(&[255; 16]), Err(header::Error::HeaderTooLarge)));
    let whole = safetensors(3, 6);
    assert!((0..whole.len()).all(|length| read(&whole[..length]).is_err()));
}
