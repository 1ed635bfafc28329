// What a gateway needs of the driver's JVM: Spark's Hadoop configuration, its user, and tokens. Janino compiles it.
//
// The tokens are Spark's, and where the driver has a keytab or a ticket, also our own. Spark gets none for a file system
// that it was not told of at the start, and with a ticket it never gets new ones. Ours are replaced halfway through
// their validity. The keytab and the ticket stay here.

import java.io.*;
import java.security.PrivilegedExceptionAction;
import java.util.*;
import java.util.function.Function;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.spark.SparkContext;
import org.apache.spark.sql.SparkSession;

public class Access implements Function {
  static final long UNKNOWN_VALIDITY_MS = 3600000L;
  static final long RETRY_DELAY_MS = 5000L;
  static final String NO_TICKET = "The driver's Kerberos ticket has expired, or it has none. "
      + "Run kinit on the driver's host, or submit with --principal and --keytab";

  final UserGroupInformation user = currentUser();
  final Map grants = new java.util.concurrent.ConcurrentSkipListMap(); // by root
  volatile SparkContext context;

  /** Our tokens for one root. Each has its own lock, because a NameNode may be silent for minutes. */
  static class Grant {
    volatile Credentials tokens = new Credentials();
    volatile long dueAt;
    volatile long trustedUntil;
    volatile boolean isRenewing;
    volatile String problem = "";
  }

  public void follow(Object sparkContext) {
    context = (SparkContext) sparkContext;
  }

  /**
   * Takes a question and a root. "tokens" gives them in base64.
   * "access" gives why there is no token of ours, the user, the tokens, and then the configuration's names and values.
   */
  public Object apply(Object request) {
    String[] words = (String[]) request;
    try {
      if (words[0].equals("tokens")) return new String[] {tokens()};
      return access(words[1]);
    } catch (Exception error) {
      throw new RuntimeException(error.getMessage(), error);
    }
  }

  String[] access(String root) throws Exception {
    List words = new ArrayList();
    words.add(UserGroupInformation.isSecurityEnabled() && !root.isEmpty() ? demand(root) : "");
    words.add(user.getShortUserName());
    words.add(tokens());
    for (Iterator each = configuration().iterator(); each.hasNext(); ) {
      Map.Entry entry = (Map.Entry) each.next();
      words.add(entry.getKey());
      words.add(entry.getValue());
    }
    return (String[]) words.toArray(new String[0]);
  }

  /** A session adds what `spark.conf.set` has set. */
  Configuration configuration() {
    scala.Option session = SparkSession.getDefaultSession();
    if (session.isEmpty()) return context.hadoopConfiguration();
    return ((SparkSession) session.get()).sessionState().newHadoopConf();
  }

  /** Returns the problem. A root that has never worked is forgotten, because it may be a mistake. */
  String demand(String root) {
    Grant grant = grants.containsKey(root) ? (Grant) grants.get(root) : new Grant();
    synchronized (grant) {
      if (!grant.problem.isEmpty() || System.currentTimeMillis() >= grant.trustedUntil) renew(root, grant);
    }
    if (grant.trustedUntil > 0) grants.put(root, grant);
    return grant.problem;
  }

  synchronized String tokens() throws IOException {
    Map byService = new TreeMap();
    for (Iterator each = user.getCredentials().getAllTokens().iterator(); each.hasNext(); ) {
      Token token = (Token) each.next();
      if (!token.getKind().toString().equals("YARN_AM_RM_TOKEN")) byService.put(token.getService().toString(), token);
    }
    for (Iterator roots = grants.keySet().iterator(); roots.hasNext(); ) {
      String root = (String) roots.next();
      Grant grant = (Grant) grants.get(root);
      if (System.currentTimeMillis() >= grant.dueAt && !grant.isRenewing) renewInBackground(root, grant);
      // YARN keeps the application's first token alive for days after the ticket has expired.
      boolean isTrusted = System.currentTimeMillis() < grant.trustedUntil;
      for (Iterator each = grant.tokens.getAllTokens().iterator(); each.hasNext(); ) {
        Token token = (Token) each.next();
        String service = token.getService().toString();
        if (isTrusted || !byService.containsKey(service)) byService.put(service, token);
      }
    }
    Credentials all = new Credentials();
    for (Iterator each = byService.values().iterator(); each.hasNext(); ) {
      Token token = (Token) each.next();
      all.addToken(token.getService(), token);
    }
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    all.writeTokenStorageToStream(new DataOutputStream(bytes));
    return Base64.getEncoder().encodeToString(bytes.toByteArray());
  }

  void renewInBackground(final String root, final Grant grant) {
    grant.isRenewing = true;
    Thread thread = new Thread(new Runnable() {
      public void run() {
        try {
          synchronized (grant) {
            renew(root, grant);
          }
        } finally {
          grant.isRenewing = false;
        }
      }
    }, "zoo_cluster-tokens");
    thread.setDaemon(true);
    thread.start();
  }

  void renew(final String root, final Grant grant) {
    grant.dueAt = System.currentTimeMillis() + RETRY_DELAY_MS;
    try {
      UserGroupInformation login = logIn();
      grant.problem = login == null ? NO_TICKET : "";
      if (login == null) return;
      try {
        login.doAs(new PrivilegedExceptionAction() {
          public Object run() throws Exception {
            obtain(root, grant);
            return null;
          }
        });
      } finally {
        FileSystem.closeAllForUGI(login);
      }
    } catch (Exception error) {
      grant.problem = "The driver cannot get a token for " + root + " (" + error + ")";
    }
  }

  /** Returns a new login, because Hadoop gives no token to a user who holds one. */
  UserGroupInformation logIn() throws IOException {
    String principal = context.conf().get("spark.kerberos.principal", "");
    String keytab = context.conf().get("spark.kerberos.keytab", "");
    if (!principal.isEmpty()) {
      return UserGroupInformation.loginUserFromKeytabAndReturnUGI(principal, keytab.replaceFirst("^(local|file):(//)?", ""));
    }
    UserGroupInformation login;
    try {
      login = UserGroupInformation.getUGIFromTicketCache((String) null, (String) null);
    } catch (IOException noTicket) {
      return null;
    }
    UserGroupInformation real = user.getRealUser() == null ? user : user.getRealUser();
    // On a shared host the cache may be another principal's.
    if (!login.hasKerberosCredentials() || !login.getUserName().equals(real.getUserName())) return null;
    return real == user ? login : UserGroupInformation.createProxyUser(user.getUserName(), login);
  }

  void obtain(String root, Grant grant) throws Exception {
    Configuration conf = configuration();
    Credentials tokens = new Credentials();
    long now = System.currentTimeMillis();
    new Path(root + "/").getFileSystem(conf).addDelegationTokens(user.getShortUserName(), tokens);
    long validityMs = Long.MAX_VALUE / 16;
    for (Iterator each = tokens.getAllTokens().iterator(); each.hasNext(); ) {
      Token token = (Token) each.next();
      // Only a renewal tells when a token expires.
      validityMs = Math.min(validityMs, token.isManaged() ? token.renew(conf) - now : UNKNOWN_VALIDITY_MS);
    }
    grant.tokens = tokens;
    grant.dueAt = now + Math.max(RETRY_DELAY_MS, validityMs / 2);
    grant.trustedUntil = now + validityMs / 4 * 3;
  }

  static UserGroupInformation currentUser() {
    try {
      return UserGroupInformation.getCurrentUser();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
