// Turns a user's file into an image that the server accepts.

import {MAX_BODY_BYTES} from "./api.js";

const LARGE = {bytes: 4 * 2 ** 20, pixels: 16e6};
const SHRUNK = {pixels: 4e6, side: 16000}; // Some browsers have no longer canvas.
// Base64 adds a third, and the question needs room too.
const MAX_FILE_BYTES = MAX_BODY_BYTES * 3 / 4 - 2 ** 20;

/** The formats that the server reads, by how a file begins. A file's name and type may be wrong. */
const SIGNATURES = {
  DICOM: /^.{128}DICM/s, // First, because its first 128 bytes may be another format's header.
  PDF: /^%PDF-/,
  JPEG: /^\xff\xd8\xff/,
  PNG: /^\x89PNG/,
  WebP: /^RIFF.{4}WEBP/s,
  GIF: /^GIF8[79]a/,
  BMP: /^BM.{12}[\x0c-\x7c]\0\0\0/s,
  AVIF: /^.{4}ftyp.{0,32}avi[fs]/s,
  TIFF: /^(II[*+]\0|MM\0[*+])/,
  PPM: /^P[1-6f]\s+[#\d]/,
  "JPEG 2000": /^(\0\0\0\x0cjP {2}|\xff\x4f\xff\x51)/,
};

/** Returns {name, uri, format, viewable, notice}. `notice` says how the image was changed, if it was. */
export async function readImage(file) {
  const {name} = file;
  const start = await file.slice(0, 132).arrayBuffer().catch(() => {
    throw new Error(`${name} cannot be read. If it is a folder, choose the images in it.`);
  });
  const header = String.fromCharCode(...new Uint8Array(start));
  const format = Object.keys(SIGNATURES).find(each => SIGNATURES[each].test(header));
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!format && !bitmap) {
    throw new Error(`${name} is not an image that the server reads. Use JPEG, PNG, WebP, TIFF, PDF or DICOM.`);
  }
  try {
    if (bitmap && (!format || shouldShrink(file, bitmap, format, header))) return redrawn(file, bitmap);
    if (file.size > MAX_FILE_BYTES) {
      throw new Error(`${name} is ${megabytes(file.size)}, and this browser cannot shrink it. `
        + `Save it as a JPEG or PNG, or under ${megabytes(MAX_FILE_BYTES)}.`);
    }
    return {name, format, uri: await dataUri(file, format), viewable: Boolean(bitmap)};
  } finally {
    bitmap?.close();
  }
}

function shouldShrink(file, {width, height}, format, header) {
  // A canvas keeps the top 8 bits, which leaves a 12-bit scan nearly black. The server does better.
  const has16Bits = format === "PNG" && header.charCodeAt(24) === 16;
  if (has16Bits) return file.size > MAX_FILE_BYTES;
  return file.size > LARGE.bytes || width * height > LARGE.pixels;
}

function redrawn({name, size}, bitmap) {
  const {width, height} = bitmap;
  const scale = Math.min(1, Math.sqrt(SHRUNK.pixels / (width * height)), SHRUNK.side / Math.max(width, height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(width * scale));
  canvas.height = Math.max(1, Math.round(height * scale));
  const context = canvas.getContext("2d", {willReadFrequently: true});
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  const notice = scale < 1
    ? `${name} was shrunk from ${width} × ${height} to ${canvas.width} × ${canvas.height} pixels.`
    : `${name} (${megabytes(size)}) was converted to JPEG.`;
  return {name, format: "JPEG", uri: canvas.toDataURL("image/jpeg", 0.92), viewable: true, notice};
}

function dataUri(file, format) {
  const types = {PDF: "application/pdf", DICOM: "application/dicom", PPM: "image/x-portable-anymap", "JPEG 2000": "image/jp2"};
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(new Blob([file], {type: types[format] ?? `image/${format.toLowerCase()}`}));
  });
}

function megabytes(bytes) {
  return `${Math.floor(bytes / 1e5) / 10} MB`;
}
