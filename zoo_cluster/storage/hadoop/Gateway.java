// Hadoop's FileSystem behind a port on loopback. gateway.py describes the protocol.
//
// Spark's own Janino compiles this where it runs. Janino knows no lambdas, and ignores generics.
// It must compile against Hadoop 3.1 and Java 8, so what came later is called by reflection.

import java.io.*;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.net.*;
import java.security.*;
import java.util.*;
import java.util.function.Function;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Options;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.ipc.RemoteException;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;

public class Gateway {
  static final int DATA = 0, WORDS = 1, FAILURE = 2;
  static final int CHUNK_BYTES = 128 << 10;
  static final int STRANGER_TIMEOUT_MS = 10000;
  static final int TOKEN_INTERVAL_MS = 1000;
  static final String ABORTABLE = "fs.capability.outputstream.abortable";

  final String callersKey = newKey();
  final String ownKey = newKey();
  Function access; // only in the driver's JVM
  ServerSocket server;
  volatile Configuration conf;
  volatile UserGroupInformation user;

  /** A node's JVM. Its input has the system properties, which may hold secrets. Its output has the address. */
  public static void main(String[] arguments) throws Exception {
    PrintStream caller = System.out;
    System.setOut(System.err);
    DataInputStream input = new DataInputStream(System.in);
    input.readByte();
    String[] properties = readWords(input);
    for (int i = 0; i + 1 < properties.length; i += 2) System.setProperty(properties[i], properties[i + 1]);
    Gateway gateway = new Gateway();
    caller.println("address " + gateway.listen(Integer.parseInt(arguments[0])));
    gateway.followTokenFile(new File(arguments[1]));
  }

  /** Inside the driver's JVM, for as long as the Python process lives. Returns the address. */
  public String serveDriver(Object driversAccess, int port, final int pythonPid) throws IOException {
    access = (Function) driversAccess;
    String address = listen(port);
    start(new Runnable() {
      public void run() {
        while (new File("/proc/" + pythonPid).exists()) {
          try {
            Thread.sleep(TOKEN_INTERVAL_MS);
            if (user != null) addTokens(ask("tokens", "")[0]);
          } catch (Exception error) { // a call that lacks a token reports the cause
          }
        }
        IOUtils.closeStream(server);
      }
    });
    return address;
  }

  String listen(int port) throws IOException {
    server = new ServerSocket(port, 4096, InetAddress.getByName("127.0.0.1"));
    start(new Runnable() {
      public void run() {
        while (!server.isClosed()) {
          try {
            start(new Session(server.accept()));
          } catch (Throwable error) { // no descriptor or thread is left, for now
            java.util.concurrent.locks.LockSupport.parkNanos(50000000L);
          }
        }
      }
    });
    return server.getLocalPort() + " " + callersKey + " " + ownKey;
  }

  void followTokenFile(File file) throws Exception {
    long readVersion = 0;
    while (true) {
      long version = file.lastModified();
      if (user != null && version != readVersion && file.length() > 0) {
        user.addCredentials(Credentials.readTokenStorageFile(file, conf));
        readVersion = version;
      }
      Thread.sleep(TOKEN_INTERVAL_MS);
    }
  }

  /** The words are the user, the tokens, and then names and values. Open file systems keep theirs, as in Spark. */
  synchronized void configure(String[] words) throws IOException {
    Configuration given = new Configuration();
    for (int i = 3; i + 1 < words.length; i += 2) given.set(words[i], words[i + 1]);
    conf = given;
    if (user == null) {
      if (access == null) UserGroupInformation.setConfiguration(given);
      // As in an executor: with a Kerberos login, Hadoop would not say which of two credentials has failed.
      UserGroupInformation login = UserGroupInformation.getCurrentUser();
      UserGroupInformation named = UserGroupInformation.createRemoteUser(words[1].isEmpty() ? login.getUserName() : words[1]);
      named.addCredentials(login.getCredentials());
      user = named;
    }
    addTokens(words[2]);
  }

  void addTokens(String base64) throws IOException {
    if (base64.isEmpty()) return;
    Credentials tokens = new Credentials();
    tokens.readTokenStorageStream(new DataInputStream(new ByteArrayInputStream(Base64.getDecoder().decode(base64))));
    user.addCredentials(tokens);
  }

  String[] ask(String question, String root) {
    return (String[]) access.apply(new String[] {question, root});
  }

  /** One connection, with at most one open file. What was written without a commit is discarded at its end. */
  class Session implements Runnable {
    final Socket socket;
    DataInputStream in;
    DataOutputStream out;
    FileSystem fs;
    FSDataInputStream reader;
    FSDataOutputStream writer;
    Path staged; // null where the store itself shows a file only once it is closed
    Throwable writeFailure;

    Session(Socket socket) {
      this.socket = socket;
    }

    public void run() {
      try {
        socket.setTcpNoDelay(true);
        in = new DataInputStream(new BufferedInputStream(socket.getInputStream()));
        out = new DataOutputStream(new BufferedOutputStream(socket.getOutputStream()));
        if (!exchangeKeys()) return;
        while (true) {
          if (in.readByte() == DATA) write();
          else answer(readWords(in));
        }
      } catch (IOException ended) {
      } finally {
        discard();
        IOUtils.closeStream(reader);
        IOUtils.closeSocket(socket);
      }
    }

    boolean exchangeKeys() throws IOException {
      byte[] given = new byte[callersKey.length()];
      socket.setSoTimeout(STRANGER_TIMEOUT_MS);
      in.readFully(given);
      socket.setSoTimeout(0);
      if (!MessageDigest.isEqual(given, callersKey.getBytes("UTF-8"))) return false;
      out.writeBytes(ownKey);
      out.flush();
      return true;
    }

    void answer(final String[] words) throws IOException {
      List reply = new ArrayList();
      try {
        if (words[0].equals("configure")) configure(words);
        else if (words[0].equals("access") || words[0].equals("tokens")) Collections.addAll(reply, ask(words[0], words[1]));
        else performAsUser(words, reply);
      } catch (Throwable error) {
        send(FAILURE, describe(error));
        return;
      }
      send(WORDS, reply);
    }

    void performAsUser(final String[] words, final List reply) throws Exception {
      user.doAs(new PrivilegedExceptionAction() {
        public Object run() throws Exception {
          if (reader != null || writer != null) performOnOpenFile(words);
          else perform(words, reply);
          return null;
        }
      });
    }

    /** The words are the command, a scheme, an authority, a path, and what the command needs besides. */
    void perform(String[] words, List reply) throws Exception {
      String command = words[0];
      if (command.equals("connector")) {
        reply.add(FileSystem.getFileSystemClass(words[1], conf).getName());
        return;
      }
      if (words[1].equals("file")) throw new IOException("Local files are not served");
      Path path = pathOf(words, 3);
      fs = path.getFileSystem(conf);
      if (command.equals("stat")) {
        addEntries(reply, new FileStatus[] {fs.getFileStatus(path)});
      } else if (command.equals("list")) {
        addEntries(reply, fs.listStatus(path));
      } else if (command.equals("glob")) {
        addEntries(reply, fs.globStatus(path));
      } else if (command.equals("mkdirs")) {
        if (!fs.mkdirs(path)) throw new IOException("The folder was not made");
      } else if (command.equals("delete")) {
        fs.delete(path, words[4].equals("recursive"));
      } else if (command.equals("rename")) {
        replace(path, pathOf(words, 4));
      } else if (command.equals("open")) {
        addEntries(reply, new FileStatus[] {open(path)});
      } else if (command.equals("create") && canAbort(path)) {
        writer = fs.create(path, true);
      } else { // "create" or "append"
        staged = pathOf(words, 4);
        writer = fs.create(staged, false);
      }
    }

    void performOnOpenFile(String[] words) throws Exception {
      if (words[0].equals("read")) {
        read(Long.parseLong(words[1]), Long.parseLong(words[2]));
        return;
      }
      if (writeFailure != null) throw new IOException(writeFailure.getMessage(), writeFailure);
      if (words[0].equals("sync")) return;
      writer.close();
      if (words[0].equals("commit-append")) appendTo(pathOf(words, 3));
      else if (staged != null) replace(staged, pathOf(words, 3));
      writer = null;
      staged = null;
    }

    /** Returns the status of the very version that it has opened. */
    FileStatus open(Path path) throws IOException {
      FileStatus before = fs.getFileStatus(path);
      while (true) {
        reader = fs.open(path);
        FileStatus after = fs.getFileStatus(path);
        if (after.getModificationTime() == before.getModificationTime()) return before;
        reader.close();
        before = after;
      }
    }

    void read(long offset, long size) throws IOException {
      byte[] buffer = new byte[(int) Math.min(size, (long) CHUNK_BYTES)];
      if (reader.getPos() != offset) reader.seek(offset);
      for (long left = size; left > 0; left -= buffer.length) {
        int count = (int) Math.min(left, (long) buffer.length);
        IOUtils.readFully(reader, buffer, 0, count);
        send(DATA, buffer, count);
      }
    }

    /** Data has no answer, so a failure waits for the next command. */
    void write() throws IOException {
      int left = in.readInt();
      byte[] buffer = new byte[Math.min(left, CHUNK_BYTES)];
      for (; left > 0; left -= buffer.length) {
        int count = Math.min(left, buffer.length);
        in.readFully(buffer, 0, count);
        if (writeFailure != null) continue;
        try {
          writer.write(buffer, 0, count);
        } catch (Throwable error) {
          writeFailure = error;
        }
      }
    }

    /** The plain `rename` refuses a file that exists, and would move into a folder that does. */
    void replace(Path source, Path target) throws Exception {
      if (source.equals(target)) return;
      FileSystem holder = fs;
      if (fs.getUri().getScheme().equals("viewfs")) { // it would delete the target first, where HDFS needs one step
        source = new Path(fs.resolvePath(source.getParent()), new Path((String) null, (String) null, "./" + source.getName()));
        target = new Path(fs.resolvePath(target.getParent()), new Path((String) null, (String) null, "./" + target.getName()));
        holder = target.getFileSystem(conf);
      }
      Class[] types = {Path.class, Path.class, Options.Rename[].class};
      Method rename = FileSystem.class.getDeclaredMethod("rename", types);
      rename.setAccessible(true);
      rename.invoke(holder, new Object[] {source, target, new Options.Rename[] {Options.Rename.OVERWRITE}});
    }

    void appendTo(Path target) throws Exception {
      if (!fs.exists(target)) {
        replace(staged, target);
        return;
      }
      IOUtils.copyBytes(fs.open(staged), fs.append(target), CHUNK_BYTES, true);
      fs.delete(staged, false);
    }

    /** A rename in S3 is a copy, but there an upload shows only when it is complete. */
    boolean canAbort(Path path) throws Exception {
      try {
        Method has = FileSystem.class.getMethod("hasPathCapability", new Class[] {Path.class, String.class});
        return Boolean.TRUE.equals(has.invoke(fs, new Object[] {path, ABORTABLE}));
      } catch (NoSuchMethodException tooOld) {
        return false;
      }
    }

    void discard() {
      if (writer == null) return;
      try {
        if (staged == null) {
          FSDataOutputStream.class.getMethod("abort", new Class[0]).invoke(writer, new Object[0]);
        } else {
          IOUtils.closeStream(writer);
          fs.delete(staged, false);
        }
      } catch (Exception error) { // a later listing removes it
      }
    }

    void send(int kind, List words) throws IOException {
      StringBuilder text = new StringBuilder();
      for (int i = 0; i < words.size(); i++) text.append(words.get(i)).append('\0');
      byte[] bytes = text.toString().getBytes("UTF-8");
      send(kind, bytes, bytes.length);
    }

    void send(int kind, byte[] bytes, int count) throws IOException {
      out.writeByte(kind);
      out.writeInt(count);
      out.write(bytes, 0, count);
      out.flush();
    }
  }

  static Path pathOf(String[] words, int index) {
    return new Path(words[1], words[2].isEmpty() ? (String) null : words[2], words[index]);
  }

  static void addEntries(List reply, FileStatus[] entries) {
    for (int i = 0; entries != null && i < entries.length; i++) {
      reply.add(entries[i].getPath().toUri().getPath());
      reply.add(entries[i].isDirectory() ? "folder" : "file");
      reply.add(Long.valueOf(entries[i].getLen()));
      reply.add(Long.valueOf(entries[i].getModificationTime()));
    }
  }

  /** Returns the class and the message of an error, and of each of its causes. */
  static List describe(Throwable error) {
    List words = new ArrayList();
    for (Throwable each = error; each != null; each = each.getCause()) {
      if (each instanceof InvocationTargetException || each instanceof java.lang.reflect.UndeclaredThrowableException) continue;
      words.add(each instanceof RemoteException ? ((RemoteException) each).getClassName() : each.getClass().getName());
      words.add(String.valueOf((Object) each.getMessage()).replace('\0', ' '));
    }
    return words;
  }

  static String[] readWords(DataInputStream in) throws IOException {
    byte[] bytes = new byte[in.readInt()];
    in.readFully(bytes);
    return new String(bytes, "UTF-8").split("\0", -1);
  }

  static String newKey() {
    byte[] bytes = new byte[24];
    new SecureRandom().nextBytes(bytes);
    return Base64.getUrlEncoder().encodeToString(bytes);
  }

  static void start(Runnable work) {
    Thread thread = new Thread(work, "zoo_cluster-hadoop");
    thread.setDaemon(true);
    thread.start();
  }
}
